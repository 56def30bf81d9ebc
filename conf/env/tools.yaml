# The model may call your functions before it answers. The run's rewards judge the answer.
_target_: exp.environments.tools.Tools
functions: ??? # import paths, such as [my_module.add]
max_turns: 8
