# @package _global_
# SmolLM2-360M answers everyday requests, as the teacher of `instructions_sft`.
defaults:
  - override /dataset: requests
  - override /algo: pairs

name: instructions_replies
scale: quick
model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
algo:
  method: demonstrations
  temperature: 0
  prompts_per_step: 400
  max_rows: 100
trainer:
  max_completion_length: 112 # a reply that is cut here is learnt without an end, so it teaches no brevity
