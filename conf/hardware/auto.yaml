# One process on each visible GPU, or one on the CPU if there is none.
defaults:
  - deepspeed: none
  - _self_

device: auto
processes: null
