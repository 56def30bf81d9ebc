# The share of a row's verifiable instructions, such as IFEval's, that the reply follows.
instructions:
  _target_: exp.rewards.instructions.Instructions
  weight: 1.0
  partial_credit: true
  loose: false
  published: null
  held_out: ${oc.select:dataset.hold_out,null}
