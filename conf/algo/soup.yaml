# @package _global_
# Rewarded Soups: average models that were each trained for one reward. It evaluates a grid of preferences, or with
# `preference=...` saves the average for that one.
algo:
  _target_: exp.algos.soup.Soup
  runs: ???
