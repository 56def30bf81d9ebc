# Whether the answer is right: by a reasoning-gym task's own scorer, or else by math-verify against a column.
accuracy:
  _target_: exp.rewards.verifiable.Accuracy
  weight: 1.0
  extract: tag # the last <answer> tag; or boxed, last_number, whole, regex (with pattern)
  column: answer # or a path inside one, such as reward_model.ground_truth
  partial_credit: true
  # leading_zeros: ignore reads a right answer such as 025 as the number 25
