# ZeRO-2, with the optimizer's state and its step on the CPU.
stage: 2
zero_optimization:
  offload_optimizer:
    device: cpu
