# Your data: JSON, JSONL, CSV, TSV, Parquet or text, a folder of those, a `save_to_disk` folder, or a hub id.
_target_: exp.data.files.load_file
path: ???
columns: {}
prompt_template: null
completion_template: null
size: null
eval_size: null
eval_path: null
format: auto
