# Qwen3 chat, 4B, the release that answers without reasoning first.
path: Qwen/Qwen3-4B-Instruct-2507
gradient_checkpointing: true
