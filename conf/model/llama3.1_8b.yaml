# Llama 3.1 chat, 8B. Gated: accept its licence on the hub and set HF_TOKEN.
path: meta-llama/Llama-3.1-8B-Instruct
gradient_checkpointing: true # recompute activations: less memory, more time
