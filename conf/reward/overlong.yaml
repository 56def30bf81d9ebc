# DAPO's soft overlong punishment: falls from 0 to -1 over the last tokens before the cap on length.
overlong:
  _target_: trl.rewards.get_soft_overlong_punishment
  max_completion_len: ${oc.select:trainer.max_completion_length,${oc.select:trainer.response_length,20}}
  soft_punish_cache: 4 # how many tokens; the paper takes a fifth of the cap
