# @package _global_
# GRPO: sample a group of replies to each prompt, and move toward those that beat their group.
algo:
  _target_: exp.algos.grpo.GRPO
  # advantage, loss: a function of your own, as module.function; see docs/extending.md
  # dynamic_sampling.rounds, .skip: spend fewer samples on prompts whose replies all score alike; see docs/sampling.md
  # lag: 1 samples that many batches ahead, so that slow rewards hold up nothing; see docs/async.md
  fast: true # false takes padded micro-batches and transformers' generate
  token_budget: null # tokens in a forward pass, which sets the memory; null is 4096 on a GPU, and 512 or 1280 on a CPU

# Any field of TRL's GRPOConfig. The length, the batch and the learning rate follow the job: see docs/scale.md.
trainer:
  num_generations: ${usually:8} # replies per prompt
  per_device_train_batch_size: 8 # counts replies, not prompts
  beta: ${usually:0.02} # weight of the KL penalty; at 0, KL is not measured either
  lr_scheduler_type: constant_with_warmup # constant until you set warmup_steps
  logging_steps: 1
  save_total_limit: 2
