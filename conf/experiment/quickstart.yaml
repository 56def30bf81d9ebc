# @package _global_
# `make run`: cheer up whoever complains. Sentiment alone is gamed within 15 steps, so two bounds hold the replies in place.
defaults:
  - override /reward: [rm, relevance, finished]

name: quickstart
dataset:
  system_prompt: You are a kind friend. Cheer me up in one short sentence about my problem.
reward:
  relevance: {at_least: 0} # a logit; a reply to another complaint gets about -11
  finished: {at_least: 1}
trainer:
  max_steps: 20
  max_completion_length: 32
  temperature: 0.8
  num_generations: 4
  learning_rate: 4e-4
eval:
  samples: 2
  temperature: 0.8
