# @package _global_
# `hh_morlhf` on a laptop, with GRPO, for sentiment against relevance.
defaults:
  - task/hh_small
  - override /reward: [sentiment, relevance, own_words]
  - override /algo: grpo

name: hh_morlhf_small
reward:
  own_words: {at_least: 0.9} # relevance is highest for repeating the question
trainer:
  learning_rate: 1e-3
  max_steps: 30
  beta: 0.2 # at GRPO's usual 0.02, the replies become "great great great"
