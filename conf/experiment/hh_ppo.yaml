# @package _global_
# The third stage of RLHF, sized for a laptop. Give a run of `hh_sft` as `model.path`, and one of `hh_reward_model` as
# `reward.rm.path`.
defaults:
  - override /model: distilgpt2
  - override /dataset: hh
  - override /reward: [rm, length]
  - override /algo: ppo

name: hh_ppo
scale: quick
reward:
  rm:
    path: ???
    normalize: measured
  length: {scale: 1, at_most: -16} # 16 tokens or more on average; alone, the reward model favours "I'm sorry."
dataset:
  eval_size: 48
  max_prompt_tokens: 48
  eval_max_prompt_tokens: 48
trainer:
  max_completion_length: 24
  max_steps: 25
  learning_rate: 3e-4
  kl_coef: 0.2
