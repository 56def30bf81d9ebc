# 1 for exactly one `<think>` block and then one `<answer>` block, and otherwise 0.
format:
  _target_: exp.rewards.verifiable.Format
  weight: 1.0
