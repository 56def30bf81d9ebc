# A language model grades each reply by your rubric. Give a path or a url.
judge:
  _target_: exp.rewards.judge.Judge
  weight: 1.0
  rubric: ??? # what makes a reply good: the text, or a .txt or .md file
  path: null # a local model
  url: null # or an OpenAI-compatible server, such as http://localhost:8000/v1
  served_model: null
  key_variable: null # the environment variable that holds the server's key
  mode: score # or rank: in training, the replies to a prompt are compared
  verdicts: [1, 2, 3, 4, 5] # from the worst, which scores 0, to the best, which scores 1
  probabilities: false # a local judge's expected score, from the probabilities of the verdicts' tokens
  columns: [] # of the dataset, to show too, such as a reference answer
  max_new_tokens: 512 # for the judge's reasons and verdict
