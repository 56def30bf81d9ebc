# A reward model of your choice.
rm:
  _target_: exp.rewards.model.RewardModel
  path: ???
  input: auto
  label: null
  score: null
