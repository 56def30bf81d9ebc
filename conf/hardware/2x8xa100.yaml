# Two nodes of eight A100s. It needs `launcher=slurm`, or torchrun on each node (`launch/multi_node.sh`).
defaults:
  - deepspeed: auto
  - _self_

device: cuda
gpu: a100
nodes: 2
processes: 8
bf16: true
gpu_memory_gb: 80 # some have 40
cpus: 48
memory_gb: 384
