# @package _global_
# SmolLM2 learns to follow verifiable constraints, while bounds keep its replies on topic.
defaults:
  - override /dataset: instructions
  - override /reward: [instructions, relevance, own_words, finished]

name: instructions_small
scale: quick
dataset:
  hold_out: [postscript, number_bullet_lists, end_checker, letter_frequency]
  max_instructions: 2
  max_words: 40
  variants: 6
  max_prompt_tokens: 130
  eval_size: 16
reward:
  relevance: {at_least: -3} # a logit, about where the model starts
  own_words: {at_least: 0.85} # an echo of the prompt is relevant, and meets many constraints
  finished: {at_least: 0.6}
trainer:
  max_steps: 140
  max_completion_length: 64
  num_generations: 4
  gradient_accumulation_steps: 4
  temperature: 0.9
  beta: 0
  learning_rate: 5e-4
  lr_scheduler_type: linear
eval: {samples: 1, temperature: 0}
