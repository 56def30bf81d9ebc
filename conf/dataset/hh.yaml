# Anthropic's helpful and harmless dialogues. A chat model gets messages, and a base model the raw transcript.
_target_: exp.data.named.hh.load_hh
path: Anthropic/hh-rlhf
subset: null
min_prompt_tokens: 8
max_prompt_tokens: 256
eval_max_prompt_tokens: 512
eval_stride: null
