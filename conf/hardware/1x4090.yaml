# One consumer card. For 7B models, add `model.quantization=4bit`.
defaults:
  - deepspeed: none
  - _self_

device: cuda
gpu: rtx4090
processes: 1
bf16: true
gpu_memory_gb: 24
cpus: 8
memory_gb: 32
