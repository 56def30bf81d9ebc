# A penalty for a reply that repeats itself.
repetition:
  _target_: exp.rewards.shape.repetition
  weight: 1.0
  ngram_size: 3
  max_penalty: -1.0
