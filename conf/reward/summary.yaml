# GPT-2, trained on the comparisons of `dataset=summarize`.
summary:
  _target_: exp.rewards.model.RewardModel
  weight: 1.0
  path: Tristan/gpt2_reward_summarization
  input: source_text
  source: post
  label: 0
