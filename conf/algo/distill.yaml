# @package _global_
# On-policy distillation: the student samples, and learns the teacher's distribution at each of its own tokens.
defaults:
  - override /reward: none

algo:
  _target_: exp.algos.distill.Distill
  teacher: ???
  beta: 1.0
  reward_weight: 0.0
  fast: true
  token_budget: null

trainer:
  num_generations: 4
  per_device_train_batch_size: 8
  lr_scheduler_type: constant_with_warmup
  logging_steps: 1
  save_total_limit: 2
