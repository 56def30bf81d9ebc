# Whether a summary says only what its source does.
faithful:
  _target_: exp.rewards.model.RewardModel
  weight: 1.0
  path: CogComp/bart-faithful-summary-detector
  input: source_pair
  source: post
  label: 1
