# Your prompts: JSON, JSONL or a save_to_disk folder, with a "prompt" or "instruction" column.
_target_: exp.data.files.load_file
path: ???
size: null # at most this many training prompts
eval_size: null # held-out prompts; null takes a fifth, up to 64
format: auto # chat: through the chat template; text: as written; auto: chat if the model has a template
