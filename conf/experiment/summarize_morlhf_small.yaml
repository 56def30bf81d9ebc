# @package _global_
# summarize_morlhf on a laptop, with GRPO.
defaults:
  - task/summarize_small
  - override /algo: grpo

name: summarize_morlhf_small
trainer:
  learning_rate: 1e-3
  max_steps: 15
