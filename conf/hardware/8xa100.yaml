# One node of eight A100s, with weights, gradients and optimizer sharded.
defaults:
  - deepspeed: zero3
  - _self_

device: cuda
gpu: a100
processes: 8
bf16: true
gpu_memory_gb: 80 # some have 40
cpus: 48 # what SLURM is asked for, on each node
memory_gb: 384
