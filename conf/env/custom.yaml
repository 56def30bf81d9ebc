# Your class, with reset and step. Its constructor's parameters are further env.* settings. Use with reward=env.
_target_: ??? # an import path, such as my_module.Game
max_turns: 8
