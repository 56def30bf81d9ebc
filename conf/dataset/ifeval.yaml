# The 541 prompts of IFEval (Zhou et al., 2023), for `algo=eval` or `eval.sets`.
_target_: exp.data.named.instructions.load_ifeval
path: google/IFEval
kinds: null
system_prompt: null # as published, whatever the run's is
brings:
  rewards: [instructions]
  eval: {temperature: 0, max_new_tokens: 1280} # as in lm-eval
