# What the environment paid over the episode.
env:
  _target_: exp.rewards.episode.EpisodeReward
  weight: 1.0
