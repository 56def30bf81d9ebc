# @package _global_
# RLOO: like GRPO, but a reply is one action, and is compared with the mean of the others to its prompt.
defaults:
  - grpo
  - _self_

algo:
  _target_: exp.algos.rloo.RLOO
