# @package _global_
# Make preference pairs, or demonstrations for SFT, from the dataset's prompts. Use the run's folder as dataset.path.
algo:
  _target_: exp.algos.pairs.MakePairs
  method: teacher # one reply under each system prompt; or best_of_n: the best and worst of some samples, by the reward
  # method: demonstrations writes one reply under `positive`, and no rejected one
  # method: episodes runs env=agent, and keeps each prompt's best episode as demonstrations
  positive: Give a helpful, correct and complete answer.
  negative: Give a careless answer that is vague or wrong.
  samples: 4 # for best_of_n and episodes
  url: null # an OpenAI-compatible server as the teacher, such as http://localhost:8000/v1; null uses model.path
