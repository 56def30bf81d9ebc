# Whether the reply is a joke.
humor:
  _target_: exp.rewards.model.RewardModel
  weight: 1.0
  path: mohameddhiab/humor-no-humor
  input: reply
  label: 1
