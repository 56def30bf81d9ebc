# The model may call your Python functions before it answers.
_target_: exp.environments.tools.Tools
functions: ???
max_turns: 8
