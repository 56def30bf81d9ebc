# @package _global_
# Train a reward model on the dataset's pairs. Use the run's folder as `reward.rm.path`.
defaults:
  - override /reward: none

algo:
  _target_: exp.algos.offline.reward_model.TrainRewardModel
  head_only: false
  input: auto

trainer:
  logging_steps: 1
  save_total_limit: 2
