# Another dataset's prompts, with constraints added that a program can check.
_target_: exp.data.named.instructions.load_instructions
prompts: null
kinds: null
hold_out: null
min_instructions: 1
max_instructions: 3
max_words: 60
variants: 1
system_prompt: null # the choice's own could contradict the constraints
brings:
  rewards: [instructions]
  set: {eval_size: 32} # as a named set; with no bound, one made from the training file would take all of it
