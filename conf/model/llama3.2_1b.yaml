# Llama 3.2 chat, 1B. It is gated: accept its licence on the hub, and set `HF_TOKEN`.
path: meta-llama/Llama-3.2-1B-Instruct
