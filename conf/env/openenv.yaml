# An OpenEnv server. Use with dataset=episodes reward=env.
_target_: exp.environments.open_env.OpenEnv
url: ???
action: message # the field of the action that takes the model's text
observation: null # the field that the model reads; null takes the only one, or else all as JSON
reset_columns: [seed] # passed to the server's reset
timeout: 30 # seconds for each call
max_turns: 8
max_episodes: 16 # at once on each rank; the server must allow as many sessions
threads: 16
