# Your class with `reset` and `step`, named as `env._target_=my_module.Game`. Its constructor's parameters are further
# `env.*` keys, and every episode gets a new instance. Use with `reward=env`.
_target_: ???
max_turns: 8
