# Your function, with TRL's signature: `f(prompts, completions, **columns)` returns a number for each completion.
custom:
  _target_: exp.rewards.function.from_function
  weight: 1.0
  function: ???
  kwargs: {}
