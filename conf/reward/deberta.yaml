# OpenAssistant's general preference model.
deberta:
  _target_: exp.rewards.model.RewardModel
  weight: 1.0
  path: OpenAssistant/reward-model-deberta-v3-large-v2
  input: pair
  label: 0
