# Qwen3 chat, 4B, the release that answers without thinking first.
path: Qwen/Qwen3-4B-Instruct-2507
gradient_checkpointing: true # recompute activations: less memory, more time
