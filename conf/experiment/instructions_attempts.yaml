# @package _global_
# The teacher of `instructions_replies` tries the constraints that no rule can write into a reply.
defaults:
  - instructions_replies
  - override /dataset: instructions
  - _self_

name: instructions_attempts
dataset:
  prompts: requests
  kinds: [existence, frequency, forbidden_words, number_words, number_sentences]
  max_instructions: 1
  max_words: 100
