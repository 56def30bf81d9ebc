# @package _global_
# Supervised fine-tuning on the dataset's demonstrations.
defaults:
  - override /reward: none

algo:
  _target_: exp.algos.offline.sft.SFT

trainer:
  logging_steps: 1
  save_total_limit: 2
