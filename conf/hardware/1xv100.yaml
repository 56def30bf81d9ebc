# One V100. It has no bfloat16, so models released in bfloat16 train in float32.
defaults:
  - deepspeed: none
  - _self_

device: cuda
gpu: v100
processes: 1
bf16: false
gpu_memory_gb: 32 # some have 16
cpus: 8
memory_gb: 48
