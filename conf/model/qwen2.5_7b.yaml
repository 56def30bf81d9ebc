# Qwen2.5 chat, 7B.
path: Qwen/Qwen2.5-7B-Instruct
gradient_checkpointing: true
