# @package _global_
# Dr. GRPO (Liu et al., 2025).
# Has both of the paper's changes: advantages are not divided by their group's spread, and the loss is
# divided by the cap on length, not by the reply's. As in the paper, no KL penalty.
defaults:
  - grpo
  - _self_

name: dr_grpo
trainer:
  loss_type: dr_grpo
  scale_rewards: none
  beta: 0.0
