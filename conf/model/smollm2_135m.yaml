# A chat model small enough to train on a laptop CPU.
path: HuggingFaceTB/SmolLM2-135M-Instruct # a hub id, or a model, adapter or run folder
dtype: auto # or float32, bfloat16, float16
lora: # null trains all weights
  r: 16
  alpha: 32
  targets: all-linear
