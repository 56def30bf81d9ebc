# @package _global_
# Rewards-in-Context: fine-tune one model on replies with their scores in the prompt, and steer it when it is used.
algo:
  _target_: exp.algos.ric.RewardsInContext
  replies: pair # learn from the dataset's chosen and rejected replies; or demonstration
  offline_steps: 1000
  rounds: 2 # of sampling toward the frontier, and training on the best of that
  round_samples: 2000
  round_steps: 200
  mapping: l2 # from a preference to the scores to ask for; or linear, max

# Fields of TRL's SFTConfig. Unless you set it, learning_rate is 2e-4 with LoRA and 2e-5 without.
trainer:
  max_completion_length: 20
  per_device_train_batch_size: 8
  lr_scheduler_type: constant_with_warmup # so that the rounds still learn
  logging_steps: 1
  save_steps: 100
  save_total_limit: 2
