# @package _global_
# PPO on Llama 2 7B, for a weighted sum of a summary's quality and faithfulness. Sweep it as you would `hh_morlhf`.
defaults:
  - task/summarize
  - override /algo: ppo

name: summarize_morlhf
trainer:
  learning_rate: 1e-5
  per_device_train_batch_size: 8
  gradient_accumulation_steps: 8
  kl_coef: 0.2
  num_train_epochs: 1
  save_steps: 100
