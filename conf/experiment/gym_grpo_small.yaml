# @package _global_
# `gym_grpo` on a laptop: SmolLM2 learns to answer one-digit sums with the number alone.
defaults:
  - override /model: smollm2_135m
  - override /dataset: reasoning_gym
  - override /reward: accuracy
  - override /algo: grpo

name: gym_grpo_small
scale: quick
dataset:
  task: chain_sum
  settings: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 1}
  size: 600
  eval_size: 48 # of the 200 sums that there are
  system_prompt: Answer with the number only.
reward:
  accuracy:
    extract: last_number
trainer:
  max_completion_length: 24
  learning_rate: 2e-4
  max_steps: 40
