# @package _global_
# Scalarised PPO. Sweep it, -m preference=0,0.3,0.5,0.7,1, and give the two ends to algo=soup.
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
