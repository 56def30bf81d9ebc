# Your function, with TRL's signature: f(prompts, completions, **columns) -> one number each.
custom:
  _target_: exp.rewards.function.from_function
  weight: 1.0
  function: ??? # an import path, such as my_module.fn
  kwargs: {} # further keyword arguments for every call
  # range: [0, 1] gives the lowest and the highest score, for intervals that can be trusted
  # shapes: true says that it looks only at a reply's form
  # concurrency: 16 calls it for each group as soon as that is complete, on up to 16 threads at once
  # messages: true passes text prompts and completions as chat messages, which TRL's functions read
  # factory: true calls the function once with kwargs, and uses the reward function that it returns
