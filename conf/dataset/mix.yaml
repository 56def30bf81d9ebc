# Several datasets, each with its own share, rewards, system prompt and reply cap. See docs/mixing.md.
_target_: exp.data.mix.load_mix
sources: {} # by name, such as math: {dataset: gsm8k, share: 2, rewards: [accuracy]}, with that choice's own settings
path: null # one file for all sources,
by: null # and its column that names each row's source, such as verl's data_source
