# GPT-2 large, trained on the helpful pairs of `dataset=hh`.
helpful:
  _target_: exp.rewards.model.RewardModel
  weight: 1.0
  path: Ray2333/gpt2-large-helpful-reward_model
  input: transcript
  label: 0
