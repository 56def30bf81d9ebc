# Minus the reply's distance from a target length. A negative weight pays for long replies.
length:
  _target_: exp.rewards.shape.Length
  weight: 1.0
  target: 0
  scale: 100 # the distance that costs 1
  unit: tokens # or words, characters
