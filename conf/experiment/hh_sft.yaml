# @package _global_
# The first stage of RLHF, sized for a laptop: a base model learns to be the assistant.
defaults:
  - override /model: distilgpt2
  - override /dataset: hh
  - override /algo: sft

name: hh_sft
scale: quick
dataset:
  size: 400
  eval_size: 64
  max_prompt_tokens: 128
  eval_max_prompt_tokens: 128
trainer:
  max_length: 192
  learning_rate: 1e-3
