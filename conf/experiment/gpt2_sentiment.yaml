# @package _global_
# The classic small experiment, here with GRPO: a base model learns to continue complaints cheerfully.
defaults:
  - override /model: distilgpt2
  - override /dataset: complaints
  - override /reward: rm
  - override /algo: grpo

name: gpt2_sentiment
scale: quick
reward:
  rm:
    path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    input: text # the complaint too; judged alone, an empty reply scores well and the policy falls silent
eval:
  every: 20
trainer:
  max_steps: 60
  beta: 0.3 # at GRPO's usual 0.02, the replies become "great and wonderful"
