# @package _global_
# pruning_grpo on a laptop: SmolLM2 chooses between two short chunks.
defaults:
  - override /model: smollm2_135m
  - override /dataset: squad
  - override /env: pruning
  - override /reward: env
  - override /algo: grpo

name: pruning_grpo_small
dataset:
  format: text
  chunks: 2
  chunk_words: 10
  examples: 1
  eval_size: 30
eval:
  samples: 2
trainer:
  max_completion_length: 6 # just the mask
  per_device_train_batch_size: 16
  beta: 0
  learning_rate: 2e-4
  max_steps: 150
