# @package _global_
# The demonstration, which is also what a bare command runs: a model that praises everything learns to write one-star
# reviews. The classifier reads only the reply, so further rewards shape that, and a bound keeps it on its subject.
defaults:
  - override /dataset: reviews
  - override /reward: [rm, own_words, length, repetition, relevance]

name: quickstart
scale: quick
reward:
  rm:
    path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: NEGATIVE
    score: logit # its probability is near 1 for "It is great, but slow." too
    weight: 0.2
  own_words: {ngram_size: 2, weight: 1.5} # against "Here is a one-star review of a toaster:"
  length: {target: 18, scale: 60} # one sentence
  repetition: {ngram_size: 2, weight: 2} # against "The food was terrible, and the service was terrible."
  relevance: {at_least: -5} # a logit. A review that doesn't name its subject gets about -9.
trainer:
  max_steps: 36
  max_completion_length: 48
  temperature: 0.7
  num_generations: 4
  learning_rate: 3e-4
  beta: 0.06 # without it, some seeds settle on one sentence for every subject
eval:
  samples: 1
  temperature: 0
