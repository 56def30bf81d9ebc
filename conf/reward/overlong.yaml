# DAPO's soft overlong punishment, which falls from 0 to -1 over the last tokens before the length limit.
overlong:
  _target_: trl.rewards.get_soft_overlong_punishment
  max_completion_len: auto # The length that scores -1. `auto` takes the limit on replies.
  soft_punish_cache: auto # Over how many tokens the score falls. `auto` takes a fifth of the limit, as the paper does.
