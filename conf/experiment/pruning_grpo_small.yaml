# @package _global_
# `pruning_grpo` on a laptop: SmolLM2 chooses between two short chunks.
defaults:
  - override /model: smollm2_135m
  - override /dataset: squad
  - override /env: pruning
  - override /reward: env
  - override /algo: grpo

name: pruning_grpo_small
scale: quick
model:
  lora:
    targets: '.*\.(1[4-9]|2\d)\..*_proj' # the upper layers, which nearly halves the backward pass
dataset:
  format: text
  chunks: 2
  chunk_words: 6
  answer_first: true
  examples: 2
  eval_size: 30
eval:
  temperature: 0
trainer:
  max_completion_length: 14
  num_generations: 4
  per_device_train_batch_size: 16
  temperature: 0.7
  beta: 0
  learning_rate: 1.5e-4
  warmup_steps: 5
  max_steps: 80
