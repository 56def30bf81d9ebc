"""What passes from the sampler to the rewards to the scorer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from exp.data.records import Message

Candidates = tuple[tuple[int, ...], ...]  # for each token, those that vLLM's filters left to choose from
StopReason = Literal["end_token", "stop_string", "length"]


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...]
    group: int
    seed: int
    continues: bool = field(default=False, compare=False)  # a later request may begin with this one and its reply
    # An agent's own limits. They only save work: a sampler may write on past them, and the agent's server cuts.
    max_tokens: int | None = None
    stop_strings: tuple[str, ...] = ()


class Call(NamedTuple):
    """One of an agent's calls: the tokens that the model read, and how many it then wrote."""

    prompt_ids: tuple[int, ...]
    length: int


@dataclass(frozen=True)
class Exchange:
    """The same call as the agent saw it."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]  # for the chat template
    reply: Message
    stop: StopReason


@dataclass(frozen=True)
class Episode:
    reward: float | None
    messages: list[Message]  # the model's replies, and the observations between them
    metrics: dict[str, float | None]
    failure: str = ""  # why the environment gave it up, if it did
    calls: list[Exchange] = field(default_factory=list)  # an agent's, whose `messages` hold only its answer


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
    calls: tuple[Call, ...] = ()  # an agent's, whose replies lie end to end in `completion_ids`


OnFinish = Callable[[int, Rollout], None]  # with the index of the request


class SampleFunction(Protocol):
    def __call__(self, requests: Sequence[Request], on_finish: OnFinish | None = None, /) -> list[Rollout]:
        """One rollout for each request, in order. A sampler that can tell calls `on_finish` as each one ends."""
