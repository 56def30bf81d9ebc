# An OpenEnv server. Use with `dataset=episodes reward=env`.
_target_: exp.environments.open_env.OpenEnv
url: ???
action: message
observation: null
reset_columns: [seed]
timeout: 30
max_turns: 8
max_episodes: 16
threads: 16
