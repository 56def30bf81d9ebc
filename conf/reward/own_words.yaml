# From 1, for a reply that copies no run of words from its prompt, down to 0 for an echo. Use it as a bound beside
# `relevance`.
own_words:
  _target_: exp.rewards.shape.OwnWords
  weight: 1.0
  ngram_size: 3
