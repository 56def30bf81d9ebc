# @package _global_
# DPO: make each pair's chosen reply likelier than its rejected one, relative to the starting model.
algo:
  _target_: exp.algos.offline.dpo.DPO

# Any field of TRL's DPOConfig. Unless you set them: one epoch, and learning_rate 5e-5 with LoRA and 1e-6 without.
trainer:
  beta: 0.1
  per_device_train_batch_size: 8
  logging_steps: 1
  save_steps: 100
  save_total_limit: 2
