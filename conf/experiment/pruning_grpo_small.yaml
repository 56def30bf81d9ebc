# @package _global_
# pruning_grpo on a laptop: SmolLM2 chooses between two short chunks.
defaults:
  - override /model: smollm2_135m
  - override /dataset: squad
  - override /env: pruning
  - override /reward: env
  - override /algo: grpo

name: pruning_grpo_small
model:
  lora:
    targets: '.*\.(1[4-9]|2\d)\..*_proj' # the upper layers, which nearly halves the backward pass
dataset:
  format: text
  chunks: 2
  chunk_words: 8
  examples: 2
  eval_size: 30
eval:
  samples: 2
trainer:
  max_completion_length: 6 # just the mask
  num_generations: 4
  per_device_train_batch_size: 16
  beta: 0
  # Without a bonus for entropy the model settles on one mask before it has learnt to read; with a constant one it babbles.
  use_adaptive_entropy: true
  entropy_target: 0.4
  entropy_coef: 0.25
  entropy_coef_min: 0.25
  entropy_coef_max: 0.25
  learning_rate: 1.5e-4
  warmup_steps: 15
  max_steps: 200
  save_steps: 100
