# @package _global_
# SmolLM2 keeps the one of five chunks of 50 words that answers a question. Give a run of `pruning_sft` as `model.path`.
defaults:
  - override /model: smollm2_135m
  - override /dataset: squad
  - override /env: pruning
  - override /reward: env
  - override /algo: grpo

name: pruning_after_sft
scale: quick
model:
  lora:
    targets: '.*\.(1[4-9]|2\d)\..*_proj' # the upper layers, which nearly halves the backward pass
dataset:
  format: text
  answer_first: true
  lettered: true
  examples: 0
  eval_size: 30 # the same paragraphs as in pruning_sft
eval:
  samples: 1
  temperature: 0
trainer:
  max_completion_length: 36
  num_generations: 4
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 6
  beta: 0
  learning_rate: 1.5e-4
  max_steps: 20
