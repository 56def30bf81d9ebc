# 1 if the reply ends by itself, and 0 if it is cut off at the length limit. It suits a bound, such as
# `reward.finished.at_least=0.95`.
finished:
  _target_: exp.rewards.shape.Finished
  weight: 1.0
