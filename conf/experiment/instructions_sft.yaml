# @package _global_
# SmolLM2 learns to follow constraints from replies that are put into their form. Give a run of `instructions_replies`,
# or other demonstrations, as `dataset.path`.
defaults:
  - override /model: smollm2_135m
  - override /dataset: instructions
  - override /algo: sft

name: instructions_sft
scale: quick
dataset:
  hold_out: [postscript, number_bullet_lists, end_checker, letter_frequency]
  variants: 6
  eval_size: 16
trainer:
  per_device_train_batch_size: 6
  gradient_accumulation_steps: 1
  learning_rate: 1e-3
  lr_scheduler_type: linear
  warmup_steps: 5
  max_steps: 500
