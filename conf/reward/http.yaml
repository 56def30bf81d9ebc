# Your server: it gets {"prompts": [...], "completions": [...]}, and answers {"rewards": [...]}.
http:
  _target_: exp.rewards.http.HttpReward
  weight: 1.0
  url: ???
  key_variable: null # the environment variable that holds a bearer token
  columns: [] # of the dataset, to send too
  timeout: 60 # seconds
  retries: 3
