# @package _global_
# PPO: a critic judges every token of a reply, and the policy moves toward those that did better than it expected.
algo:
  _target_: exp.algos.ppo.PPO
  critic: head
  fast: true
  token_budget: null

trainer:
  num_ppo_epochs: 2
  num_mini_batches: 2
  kl_coef: 0.05
  lr_scheduler_type: constant_with_warmup
  logging_steps: 1
  save_total_limit: 2
