# @package _global_
# Cheer up whoever complains, which is what `dataset=complaints` runs with no reward chosen. Despite two bounds and a KL
# penalty, the model learns to praise what went wrong, which no reward here can tell from comfort.
defaults:
  - override /dataset: complaints
  - override /reward: [rm, relevance, finished]

name: cheer_up
scale: quick
dataset:
  system_prompt: Cheer the user up in one sentence.
  template: ${shipped:templates/cheer_up.jinja} # in ChatML; for a model of another format, set it to null
reward:
  rm: {path: distilbert/distilbert-base-uncased-finetuned-sst-2-english}
  relevance: {at_least: -5} # a logit, about where the model starts. Another complaint's reply gets -11, and an echo 9.
  finished: {at_least: 0.95}
trainer:
  max_steps: 20
  max_completion_length: 40
  temperature: 0.7
  num_generations: 4
  learning_rate: 2e-4
  beta: 0.1
eval:
  samples: 2
