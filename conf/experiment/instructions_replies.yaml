# @package _global_
# SmolLM2 answers everyday requests in its own words, for `instructions_sft`.
defaults:
  - override /model: smollm2_135m
  - override /dataset: requests
  - override /algo: pairs

name: instructions_replies
scale: quick
dataset:
  size: 1500
algo:
  method: demonstrations
  positive: Answer in one short paragraph.
  temperature: 0 # its likeliest replies teach it little, which leaves the constraints to learn
  prompts_per_step: 150
  max_rows: 75
trainer:
  max_completion_length: 144
