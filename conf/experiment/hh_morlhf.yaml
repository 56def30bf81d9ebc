# @package _global_
# PPO on Llama 2 7B, for a weighted sum of harmlessness and helpfulness. Sweep it with `-m preference=0,0.3,0.5,0.7,1`,
# and give the two ends to `algo=soup`.
defaults:
  - task/hh
  - override /algo: ppo

name: hh_morlhf
trainer:
  learning_rate: 1e-5
  per_device_train_batch_size: 8
  gradient_accumulation_steps: 8
  kl_coef: 0.2
  num_train_epochs: 1
  save_steps: 100
