# Two nodes of eight A100s. Start it with torchrun on each: see launch/multi_node.sh.
defaults:
  - deepspeed: zero3
  - _self_

device: cuda
gpu: a100
nodes: 2
processes: 8 # per node
bf16: true
