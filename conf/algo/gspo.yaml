# @package _global_
# GSPO (Zheng et al., 2025): one length-normalized ratio for each reply, clipped to the paper's narrow range, with no KL
# penalty. The GSPO-token variant is not included.
defaults:
  - grpo
  - _self_

name: gspo
trainer:
  importance_sampling_level: sequence
  loss_type: grpo
  epsilon: 3e-4
  epsilon_high: 4e-4
  beta: 0.0
  steps_per_generation: auto # two optimizer steps from each sampled batch; with one, nothing is ever clipped
