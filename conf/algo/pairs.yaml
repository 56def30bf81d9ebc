# @package _global_
# Make preference pairs, or demonstrations for SFT, from the dataset's prompts. Use the run's folder as `dataset.path`.
algo:
  _target_: exp.algos.pairs.MakePairs
  method: teacher
  positive: Give a helpful, correct and complete answer.
  negative: Give a careless answer that is vague or wrong.
  samples: 4
  url: null
