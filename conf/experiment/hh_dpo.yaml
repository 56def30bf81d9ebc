# @package _global_
# DPO on a laptop, in place of a reward model and PPO. Start it from an SFT run with model.path=SFT_RUN.
defaults:
  - override /model: distilgpt2
  - override /dataset: hh
  - override /algo: dpo

name: hh_dpo
dataset:
  eval_size: 300
  max_prompt_tokens: 96
  eval_max_prompt_tokens: 96
trainer:
  max_length: 128
  learning_rate: 3e-4
