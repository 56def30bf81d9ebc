# @package _global_
# DPO: make each pair's chosen reply likelier than its rejected one, relative to the starting model.
algo:
  _target_: exp.algos.offline.dpo.DPO

# Any field of TRL's DPOConfig. Unless you set them: one epoch, and learning_rate 5e-5 with LoRA and 1e-6 without.
# docs/scale.md has those of scale=full.
trainer:
  beta: 0.1
  per_device_train_batch_size: ${by_scale:8,4}
  logging_steps: 1
  save_steps: ${by_scale:100,0} # 0 leaves it to checkpoint.minutes
  save_total_limit: 2
