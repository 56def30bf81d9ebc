"""What trainers and samplers say to each other."""

from dataclasses import dataclass
from typing import Any

from exp.rollout.record import Rollout
from exp.rollout.sampler import Speed
from exp.rollout.settings import Sampling


@dataclass(frozen=True)
class Setup:
    """The first order. It spares a sampler the data, the rewards and the trainer's arguments."""

    speed: Speed
    sequence_bound: int
    head_in_float32: bool
    vllm: dict[str, Any] | None  # the arguments of its `LLM`


@dataclass(frozen=True)
class Bucket:
    """Weights that travel as one flat tensor."""

    dtype: str
    shapes: dict[str, list[int]]


@dataclass(frozen=True)
class NewWeights:
    version: int
    buckets: list[Bucket]
    still_used: list[int]  # earlier versions, with which a session may yet begin


@dataclass(frozen=True)
class Session:
    channel: int
    version: int
    sampling: Sampling
    with_candidates: bool


Order = NewWeights | Session | None  # None ends the run


@dataclass(frozen=True)
class Answer:
    """The replies that have ended since the last, by their places among the trainer's requests to this sampler."""

    rollouts: dict[int, Rollout]
    was_told_to_stop: bool  # by a signal, which the trainers may not have had
