# 1 if the reply's Python passes all of the row's tests, run inside bubblewrap.
code:
  _target_: exp.rewards.code.Code
  weight: 1.0
  column: null # where the tests are; null finds HumanEval's, MBPP's and APPS's
  timeout: 5 # seconds of CPU time
  memory_mb: 1024
  output_mb: 16
  workers: null # replies tested at once by each rank; null takes the rank's share of the cores
  python: null # an interpreter whose packages the code may import; null gives the standard library alone
