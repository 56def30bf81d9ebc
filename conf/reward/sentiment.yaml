# How positive the reply is.
sentiment:
  _target_: exp.rewards.model.RewardModel
  weight: 1.0
  path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  input: reply
  label: POSITIVE
  score: logit
