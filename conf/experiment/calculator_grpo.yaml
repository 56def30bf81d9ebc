# @package _global_
# An agent on the `openai` client learns which numbers to give its calculator. Give a run of `calculator_sft` as
# `model.path`.
defaults:
  - override /model: smollm2_135m
  - override /dataset: products
  - override /env: agent
  - override /reward: accuracy
  - override /algo: grpo

name: calculator_grpo
scale: quick
env:
  function: exp.environments.agents.calculator.solve
  max_turns: 3
dataset:
  template: ${shipped:templates/tools.jinja}
  eval_size: 100
reward:
  accuracy:
    extract: last_number
eval:
  every: 10
  samples: 1
  temperature: 0
trainer:
  max_completion_length: 48
  num_generations: 8
  per_device_train_batch_size: 8
  gradient_accumulation_steps: 4
  beta: 0
  learning_rate: 2e-4
  max_steps: 40
