# The smallest Qwen2.5 chat model.
path: Qwen/Qwen2.5-0.5B-Instruct
