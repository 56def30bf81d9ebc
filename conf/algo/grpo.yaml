# @package _global_
# GRPO: sample a group of replies to each prompt, and move toward those that beat their group.
algo:
  _target_: exp.algos.grpo.GRPO
  # advantage, loss: a function of your own, as module.function; see docs/extending.md
  # dynamic_sampling.rounds, .skip: spend fewer samples on prompts whose replies all score alike; see docs/sampling.md
  fast: true # false takes padded micro-batches and transformers' generate
  token_budget: null # tokens in a forward pass, which sets the memory; null is 512 on a CPU, 4096 on a GPU

# Any field of TRL's GRPOConfig. Unless you set them, max_completion_length is 20, max_steps is 15
# (or set num_train_epochs), and learning_rate is 5e-4 with LoRA and 1e-6 without.
# docs/scale.md has those of scale=full. by_scale gives its first value at scale=quick, and its second at scale=full.
trainer:
  num_generations: 8 # replies per prompt
  per_device_train_batch_size: 8 # counts replies, not prompts
  gradient_accumulation_steps: ${by_scale:2,auto} # auto makes a step 512 replies, on any hardware
  beta: 0.02 # weight of the KL penalty; at 0, KL is not measured either
  lr_scheduler_type: constant_with_warmup # constant until you set warmup_steps
  logging_steps: 1
  save_steps: ${by_scale:10,0} # 0 leaves it to checkpoint.minutes
  save_total_limit: 2
