# @package _global_
# PPO: a critic judges every token of a reply, and the policy moves toward those that did better than it expected.
algo:
  _target_: exp.algos.ppo.PPO
  critic: head # on the policy's trunk; or a separate model, started from the policy (policy) or a reward (rm)
  # lag: 1 samples that many batches ahead, so that slow rewards hold up nothing; see docs/async.md
  fast: true # false takes padded batches and transformers' generate
  token_budget: null # tokens in a forward pass, which sets the memory; null is 4096 on a GPU, and 512 or 1280 on a CPU

# docs/ppo.md lists the rest. The length, the batch and the learning rate follow the job: see docs/scale.md.
trainer:
  num_ppo_epochs: 2 # passes over them
  num_mini_batches: 2 # optimizer steps in each pass
  kl_coef: 0.05 # at 0, KL is not measured either
  lr_scheduler_type: constant_with_warmup # constant until you set warmup_steps
  logging_steps: 1
  save_total_limit: 2
