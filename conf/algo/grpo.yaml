# @package _global_
# GRPO: sample a group of replies to each prompt, and move toward those that beat their group.
algo:
  _target_: exp.algos.grpo.GRPO
  fast: true
  token_budget: null

trainer:
  num_generations: ${usually:8}
  per_device_train_batch_size: 8
  beta: ${usually:0.02}
  lr_scheduler_type: constant_with_warmup
  logging_steps: 1
  save_total_limit: 2
