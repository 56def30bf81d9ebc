# @package _global_
# DAPO (Yu et al., 2025): GRPO with a higher upper clip, the token-level loss and no KL penalty. For the paper's other
# parts, add `algo.dynamic_sampling.rounds=3`, `trainer.mask_truncated_completions=true`, and `overlong` to the rewards.
defaults:
  - grpo
  - _self_

name: dapo
trainer:
  loss_type: dapo
  epsilon: 0.2
  epsilon_high: 0.28
  beta: 0.0
  steps_per_generation: auto # two optimizer steps from each sampled batch; with one, nothing is ever clipped
