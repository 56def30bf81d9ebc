# Whether the reply's answer is right, by a column of the data or a reasoning-gym task's own scorer.
accuracy:
  _target_: exp.rewards.verifiable.Accuracy
  weight: 1.0
  extract: auto
  column: answer
  partial_credit: true
