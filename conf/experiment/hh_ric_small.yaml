# @package _global_
# `hh_ric` on a laptop.
defaults:
  - task/hh_small
  - override /algo: ric

name: hh_ric_small
algo:
  levels: # a thousand replies are too few to teach this model what the numbers mean
    sentiment: [negative, neutral, positive]
    relevance: [vague, related, precise]
  offline_steps: 130 # one pass over the replies
  rounds: 3
  round_samples: 384
  round_steps: 30
  quantile: 0.8
eval:
  grid: [0, 0.3, 0.5, 0.7, 1] # one for each pair of words that a preference can ask for
trainer:
  learning_rate: 1e-3
  warmup_steps: 10
