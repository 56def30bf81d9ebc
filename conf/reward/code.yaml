# 1 if the reply's Python passes all of the row's tests, and otherwise 0. It runs in a bubblewrap sandbox.
code:
  _target_: exp.rewards.code.Code
  weight: 1.0
  column: null
  timeout: 5
  memory_mb: 1024
  output_mb: 16
  workers: null
  python: null
