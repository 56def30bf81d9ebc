# One node of eight A100s, which shard as much as the model needs.
defaults:
  - deepspeed: auto
  - _self_

device: cuda
gpu: a100
processes: 8
bf16: true
gpu_memory_gb: 80 # some have 40
cpus: 48
memory_gb: 384
