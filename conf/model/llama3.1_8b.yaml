# Llama 3.1 chat, 8B. It is gated: accept its licence on the hub, and set `HF_TOKEN`.
path: meta-llama/Llama-3.1-8B-Instruct
gradient_checkpointing: true
