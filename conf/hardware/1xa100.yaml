# One A100.
defaults:
  - deepspeed: none
  - _self_

device: cuda
gpu: a100
processes: 1
bf16: true
gpu_memory_gb: 80 # some have 40
cpus: 8
memory_gb: 64
