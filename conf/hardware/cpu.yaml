# The CPU, even where there is a GPU. Several processes share its cores.
defaults:
  - deepspeed: none
  - _self_

device: cpu
processes: null
