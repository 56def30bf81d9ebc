# One node of eight H100s, with weights, gradients and optimizer sharded.
defaults:
  - deepspeed: zero3
  - _self_

device: cuda
gpu: h100
processes: 8
bf16: true
gpu_memory_gb: 80
cpus: 48 # what SLURM is asked for, on each node
memory_gb: 384
