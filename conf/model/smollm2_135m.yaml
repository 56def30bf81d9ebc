# A chat model small enough to train on a laptop CPU.
path: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: auto
lora:
  r: 16
  alpha: 32
  targets: all-linear
