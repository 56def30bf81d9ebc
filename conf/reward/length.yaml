# Minus the reply's distance from a target length. A negative weight rewards long replies.
length:
  _target_: exp.rewards.shape.Length
  weight: 1.0
  target: 0
  scale: 100
  unit: tokens
