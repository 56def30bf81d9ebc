# @package _global_
# A warm start for `pruning_after_sft`. It learns on short chunks, which cost a third as much as the real ones.
defaults:
  - override /model: smollm2_135m
  - override /dataset: squad
  - override /algo: sft

name: pruning_sft
scale: quick
dataset:
  format: text
  chunk_words: 12
  answer_first: true
  lettered: true
  examples: 0
  eval_size: 30
trainer:
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 1
  learning_rate: 1e-3
  lr_scheduler_type: linear
  warmup_steps: 5
  max_steps: 200
