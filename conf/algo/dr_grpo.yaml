# @package _global_
# Dr. GRPO (Liu et al., 2025): advantages are not divided by their group's spread, and the loss is divided by the length
# limit, not by the reply's length. It has no KL penalty.
defaults:
  - grpo
  - _self_

name: dr_grpo
trainer:
  loss_type: dr_grpo
  scale_rewards: none
  beta: 0.0
