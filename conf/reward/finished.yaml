# 1 if the reply ends by itself, and 0 if it is cut at the cap. It suits a bound: reward.finished.at_least=0.95
finished:
  _target_: exp.rewards.shape.Finished
  weight: 1.0
