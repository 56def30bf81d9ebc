# @package _global_
# DPO: make each pair's chosen reply likelier than its rejected one, relative to the starting model.
defaults:
  - override /reward: none

algo:
  _target_: exp.algos.offline.dpo.DPO

trainer:
  beta: 0.1
  logging_steps: 1
  save_total_limit: 2
