# Several datasets, each with its own share, rewards, system prompt and length limit.
_target_: exp.data.mix.load_mix
sources: {}
path: null
by: null
