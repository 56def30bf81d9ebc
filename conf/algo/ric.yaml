# @package _global_
# Rewards-in-Context: fine-tune one model on replies with their scores in the prompt, and steer it when it is used.
algo:
  _target_: exp.algos.ric.RewardsInContext
  replies: pair # learn from the dataset's chosen and rejected replies; or demonstration
  offline_steps: ${by_scale:1000,2500}
  rounds: 2 # of sampling toward the frontier, and training on the best of that
  round_samples: ${by_scale:2000,20000}
  round_steps: ${by_scale:200,500}
  mapping: l2 # from a preference to the scores to ask for; or linear, max
  levels: null # words in place of numbers, worst first: {sentiment: [negative, neutral, positive], ...}

# Fields of TRL's SFTConfig. Unless you set it, learning_rate is 2e-4 with LoRA and 2e-5 without.
# docs/scale.md has those of scale=full.
trainer:
  max_completion_length: ${by_scale:20,1024}
  per_device_train_batch_size: ${by_scale:8,4}
  lr_scheduler_type: constant_with_warmup # so that the rounds still learn
  logging_steps: 1
  save_steps: ${by_scale:100,0} # 0 leaves it to checkpoint.minutes
  save_total_limit: 2
