# @package _global_
# Rewards-in-Context: fine-tune one model on replies with their scores in the prompt, and steer it when it is used.
algo:
  _target_: exp.algos.ric.RewardsInContext
  replies: pair
  rounds: 2
  mapping: l2
  levels: null

trainer:
  lr_scheduler_type: constant_with_warmup # so that the rounds still learn
  logging_steps: 1
  save_total_limit: 2
