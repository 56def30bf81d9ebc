"""What passes from the sampler to the rewards to the scorer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from exp.data.records import Message

Candidates = tuple[tuple[int, ...], ...]  # for each token, those that vLLM's filters left to choose from
StopReason = Literal["end_token", "stop_string", "length"]


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...]
    group: int
    seed: int
    continues: bool = field(default=False, compare=False)  # a later request may begin with this one and its reply


@dataclass(frozen=True)
class Episode:
    reward: float | None
    messages: list[Message]  # the model's replies, and the observations between them
    metrics: dict[str, float | None]
    failure: str = ""  # why the environment gave it up, if it did


@dataclass(frozen=True)
class Rollout:
    prompt_ids: tuple[int, ...]
    completion_ids: tuple[int, ...]  # through the token that stopped it
    own_tokens: tuple[bool, ...]  # which of those the model wrote, as opposed to its environment
    group: int
    stop: StopReason
    text: str  # as the model wrote it, less its end token or stop string; of an episode, the last
    prompt_text: str = ""  # as the model read it
    episode: Episode | None = None
    # The sampler's, after the temperature and before any filter or penalty, and NaN for an environment's tokens.
    log_probs: tuple[float, ...] | None = field(default=None, compare=False)
    candidates: Candidates | None = None


OnFinish = Callable[[int, Rollout], None]  # with the index of the request


class SampleFunction(Protocol):
    def __call__(self, requests: Sequence[Request], on_finish: OnFinish | None = None, /) -> list[Rollout]:
        """One rollout for each request, in order. A sampler that can tell calls `on_finish` as each one ends."""
