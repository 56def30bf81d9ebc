# @package _global_
# Rewarded Soups: average models that were each trained for one reward, from model.path.
# Evaluates a grid of preferences; with preference=..., saves the average for that one.
algo:
  _target_: exp.algos.soup.Soup
  runs: ??? # a run or model folder for each reward, in the rewards' order
