# @package _global_
# On-policy distillation: the student samples, and learns the teacher's distribution at each of its own tokens.
defaults:
  - override /reward: none

algo:
  _target_: exp.algos.distill.Distill
  teacher: ??? # a hub id, or a model, adapter or run folder, with the student's vocabulary
  beta: 1.0 # 1 is the reverse KL, 0 the forward KL, and between them is a Jensen-Shannon divergence
  reward_weight: 0.0 # of GRPO's loss beside the teacher's; at 0, rewards are only measured
  # lag: 1 samples that many batches ahead, so that slow rewards hold up nothing; see docs/async.md
  fast: true # false takes padded micro-batches and transformers' generate
  token_budget: null # tokens in a forward pass, which sets the memory; null is 4096 on a GPU, and 512 or 1280 on a CPU

# Any field of TRL's GRPOConfig, with the defaults of algo=grpo.
trainer:
  num_generations: 4 # replies per prompt; 1 will do unless algo.reward_weight is set
  per_device_train_batch_size: 8 # counts replies, not prompts
  lr_scheduler_type: constant_with_warmup # constant until you set warmup_steps
  logging_steps: 1
  save_total_limit: 2
