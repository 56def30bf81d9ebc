# @package _global_
# Score a model on the held-out prompts, without training. The `eval.*` keys say how.
algo:
  _target_: exp.algos.evaluate.Evaluate
