# From 0, for a reply that repeats no run of tokens, down to max_penalty.
repetition:
  _target_: exp.rewards.shape.repetition
  weight: 1.0
  ngram_size: 3
  max_penalty: -1.0
