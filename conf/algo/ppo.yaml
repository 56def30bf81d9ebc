# @package _global_
# PPO: a critic judges every token of a reply, and the policy moves toward those that did better than it expected.
algo:
  _target_: exp.algos.ppo.PPO
  critic: head # on the policy's trunk; or a separate model, started from the policy (policy) or a reward (rm)
  fast: true # false takes padded batches and transformers' generate
  token_budget: null # tokens in a forward pass, which sets the memory; null is 512 on a CPU, 4096 on a GPU

# docs/ppo.md lists the rest. Unless you set them, response_length is 20, max_steps is 25
# (or set total_episodes), and learning_rate is 2e-4 with LoRA and 1e-6 without. docs/scale.md has those of scale=full.
trainer:
  per_device_train_batch_size: ${by_scale:16,8} # episodes on each device, for each step of accumulation
  num_ppo_epochs: 2 # passes over them
  num_mini_batches: 2 # optimizer steps in each pass
  kl_coef: 0.05 # at 0, KL is not measured either
  lr_scheduler_type: constant_with_warmup # constant until you set warmup_steps
  logging_steps: 1
  save_steps: ${by_scale:10,0} # 0 leaves it to checkpoint.minutes
  save_total_limit: 2
