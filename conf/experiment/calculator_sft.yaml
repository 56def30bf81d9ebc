# @package _global_
# Teaches the calculator agent the form of a call. Give a run of `calculator_episodes` as `dataset.path`.
defaults:
  - override /model: smollm2_135m
  - override /dataset: file
  - override /algo: sft

name: calculator_sft
scale: quick
dataset:
  template: ${shipped:templates/tools.jinja}
  eval_size: 8
trainer:
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 1
  learning_rate: 1e-3
  max_steps: 30
