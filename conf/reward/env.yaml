# The sum of the rewards that the environment gave in the episode.
env:
  _target_: exp.rewards.episode.EpisodeReward
  weight: 1.0
