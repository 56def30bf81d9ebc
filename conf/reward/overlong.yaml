# DAPO's soft overlong punishment: falls from 0 to -1 over the last tokens before the cap on length.
overlong:
  _target_: trl.rewards.get_soft_overlong_punishment
  max_completion_len: ${oc.select:trainer.max_completion_length,${oc.select:trainer.response_length,${by_scale:20,1024}}}
  soft_punish_cache: ${by_scale:4,${fifth_of:${.max_completion_len}}} # how many tokens; the paper takes a fifth of the cap
