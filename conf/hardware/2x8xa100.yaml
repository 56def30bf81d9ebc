# Two nodes of eight A100s. Needs launcher=slurm, or torchrun on each node (launch/multi_node.sh).
defaults:
  - deepspeed: auto
  - _self_

device: cuda
gpu: a100
nodes: 2
processes: 8 # per node
bf16: true
gpu_memory_gb: 80 # some have 40
cpus: 48 # what SLURM is asked for, on each node
memory_gb: 384
