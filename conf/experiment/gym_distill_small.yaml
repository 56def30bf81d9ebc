# @package _global_
# A fresh SmolLM2 learns from the result of `gym_grpo_small`. Give that run's folder as `algo.teacher`.
defaults:
  - override /model: smollm2_135m
  - override /dataset: reasoning_gym
  - override /reward: accuracy # only measured
  - override /algo: distill

name: gym_distill_small
scale: quick
dataset:
  task: chain_sum
  settings: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 1}
  size: 600
  eval_size: 48
  system_prompt: Answer with the number only.
reward:
  accuracy:
    extract: last_number
algo:
  beta: 0 # the forward KL, whose gradient stays large where the student is sure and wrong
trainer:
  max_completion_length: 24
  num_generations: 1
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 1
  learning_rate: 4e-4
  lr_scheduler_type: linear
  max_steps: 12
