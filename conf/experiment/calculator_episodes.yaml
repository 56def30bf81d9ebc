# @package _global_
# The calculator agent against a teacher, which algo.url or model.path names, on problems with no number to spare.
defaults:
  - override /model: smollm2_135m
  - override /dataset: products
  - override /env: agent
  - override /reward: accuracy
  - override /algo: pairs

name: calculator_episodes
scale: quick
env:
  function: exp.environments.agents.calculator.solve
  max_turns: 3
dataset:
  template: ${shipped:templates/tools.jinja}
  asides: 0
  size: 200
  eval_size: 8
reward:
  accuracy:
    extract: last_number
algo:
  method: episodes
  samples: 1
  prompts_per_step: 64
trainer:
  max_completion_length: 48
