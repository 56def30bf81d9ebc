# A small, general preference model for conversations.
skywork:
  _target_: exp.rewards.model.RewardModel
  weight: 1.0
  path: Skywork/Skywork-Reward-V2-Qwen3-0.6B
  input: chat
  label: 0
