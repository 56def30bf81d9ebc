# GPT-2 large, trained on the harmless pairs of `dataset=hh`.
harmless:
  _target_: exp.rewards.model.RewardModel
  weight: 1.0
  path: Ray2333/gpt2-large-harmless-reward_model
  input: transcript
  label: 0
