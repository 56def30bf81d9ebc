# A reward model of your choice.
rm:
  _target_: exp.rewards.model.RewardModel
  weight: 1.0
  path: ???
  input: auto
  label: null
  score: null
