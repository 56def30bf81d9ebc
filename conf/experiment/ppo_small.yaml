# @package _global_
# PPO on a laptop: the quickstart's task, in under a quarter of an hour on 2 cores.
defaults:
  - override /model: smollm2_135m
  - override /dataset: complaints
  - override /reward: rm
  - override /algo: ppo

name: ppo_small
eval:
  every: 10
trainer:
  total_episodes: 480 # 30 steps
  num_generations: 4 # replies to one prompt share its computation, which halves the time here
