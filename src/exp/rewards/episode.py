"""`reward=env`: what the environment paid."""

from typing import Any

from exp.rewards.protocol import RewardFunction
from exp.rollout.record import Episode


class EpisodeReward(RewardFunction):
    """An episode that failed is left unscored."""

    description = "the sum of what the environment paid"
    is_paid_by_environment = True

    def __call__(self, episodes: list[Episode], **_: Any) -> list[float | None]:
        return [episode.reward for episode in episodes]
