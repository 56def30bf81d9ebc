# @package _global_
# DPO on a laptop, in place of a reward model and PPO. Give a run of `hh_sft` as `model.path`.
defaults:
  - override /model: distilgpt2
  - override /dataset: hh
  - override /algo: dpo

name: hh_dpo
scale: quick
dataset:
  eval_size: 250
  max_prompt_tokens: 56
  eval_max_prompt_tokens: 56
trainer:
  max_length: 160
  learning_rate: 3e-4
