"""`reward=env`: what the environment paid."""

from typing import Any

from exp.rollout.record import Episode


class EpisodeReward:
    description = "the sum of what the environment paid"

    def __call__(self, episodes: list[Episode], **_: Any) -> list[float | None]:
        return [episode.reward for episode in episodes]
