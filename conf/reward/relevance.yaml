# How well the reply fits the prompt, by a search re-ranker. It scores an echo of the prompt highest.
relevance:
  _target_: exp.rewards.model.RewardModel
  weight: 1.0
  path: cross-encoder/ms-marco-MiniLM-L6-v2
  input: pair
  label: 0
