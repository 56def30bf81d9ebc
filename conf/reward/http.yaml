# Your server. It gets `{"prompts": [...], "completions": [...]}`, and answers `{"rewards": [...]}`.
http:
  _target_: exp.rewards.http.HttpReward
  weight: 1.0
  url: ???
  key_variable: null
  columns: []
  timeout: 60
  retries: null
  batch_size: 16
  threads: 8
