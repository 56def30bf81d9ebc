# 1 for exactly <think>...</think> and then <answer>...</answer>.
format:
  _target_: exp.rewards.verifiable.Format
  weight: 1.0
