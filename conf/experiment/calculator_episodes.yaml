# @package _global_
# Runs the calculator agent against a teacher, which `algo.url` or `model.path` names, and keeps every finished episode.
defaults:
  - override /model: smollm2_135m
  - override /dataset: products
  - override /env: agent
  - override /reward: finished
  - override /algo: pairs

name: calculator_episodes
scale: quick
env:
  function: exp.environments.agents.calculator.solve
  max_turns: 3
dataset:
  template: ${shipped:templates/tools.jinja}
  seed: 1 # other problems than calculator_grpo's
  size: 200
  eval_size: 8
algo:
  method: episodes
  samples: 1
  prompts_per_step: 64
trainer:
  max_completion_length: 48
