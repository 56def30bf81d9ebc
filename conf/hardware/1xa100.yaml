# One A100.
defaults:
  - deepspeed: none
  - _self_

device: cuda
gpu: a100
processes: 1
bf16: true
