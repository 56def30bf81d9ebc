# ZeRO-3, with the optimizer and the shards of the weights on the CPU. The least GPU memory, and the slowest.
defaults:
  - zero3
  - _self_

zero_optimization:
  offload_optimizer:
    device: cpu
  offload_param:
    device: cpu
