# A language model, local or served, grades each reply by your rubric.
judge:
  _target_: exp.rewards.judge.Judge
  weight: 1.0
  rubric: ???
  path: null
  url: null
  served_model: null
  key_variable: null
  mode: score
  verdicts: [1, 2, 3, 4, 5]
  probabilities: false
  columns: []
  max_new_tokens: 512
