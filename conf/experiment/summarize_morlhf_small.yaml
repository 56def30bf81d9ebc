# @package _global_
# `summarize_morlhf` on a laptop, with GRPO. It is too short to do more than try the commands.
defaults:
  - task/summarize_small
  - override /reward: [relevance, length, own_words]
  - override /algo: grpo

name: summarize_morlhf_small
reward:
  own_words: {at_least: 0.8} # relevance is highest for copying the post
trainer:
  learning_rate: 1e-3
  max_steps: 15
