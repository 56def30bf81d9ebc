"""The one way from prompts to scored replies. Training, evaluation, teachers and the audit all take it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from transformers import PreTrainedModel, TrainerState

from exp.data.rows import Record
from exp.environments.collector import Draw, OnCollected
from exp.progress import made_progress
from exp.rewards.combined import Rewards, score_whole_groups
from exp.rollout.record import Rollout, SampleFunction
from exp.rollout.sampler import Sampler
from exp.rollout.settings import Sampling, derive_seed
from exp.runs.files import Row


class ServedPolicy(ABC):
    """A policy that is sampled from in a way of its own, such as through vLLM or from sharded weights."""

    @abstractmethod
    def serving(self, sampling: Sampling) -> AbstractContextManager[SampleFunction]:
        """A function that samples from it as it is now. Inside, the ranks must not wait for each other otherwise."""


Policy: TypeAlias = PreTrainedModel | ServedPolicy  # a model must have its whole weights
Serving: TypeAlias = Callable[..., AbstractContextManager[SampleFunction]]  # a mix passes each source's limits


class Playable(Protocol):
    """A `Part` of a task, or a `Mix` of several."""

    @property
    def sampler(self) -> Sampler: ...
    @property
    def rewards(self) -> Rewards: ...
    def collect(
        self, draws: Sequence[Draw], sampling: Serving, on_finish: OnCollected | None = None
    ) -> tuple[list[Record], list[Rollout]]: ...


class ScoredRollouts(NamedTuple):
    records: list[Record]  # with the prompts that the model really got
    rollouts: list[Rollout]
    rows: list[Row]  # as they are saved, with each reward's score


@dataclass(frozen=True)
class Actor:
    """Has the policy answer prompts or play episodes, and has the rewards score them. Every rank makes each call."""

    part: Playable
    serving: Serving

    @classmethod
    def of(cls, part: Playable, policy: Policy, sampling: Sampling) -> "Actor":
        if isinstance(policy, ServedPolicy):
            return cls(part, lambda: policy.serving(sampling))
        return cls(part, lambda: part.sampler.serving(policy, sampling))

    def roll_out(self, draws: Sequence[Draw], state: TrainerState | None = None, **options: Any) -> ScoredRollouts:
        records, rollouts = self.sample(draws)
        return ScoredRollouts(records, rollouts, self.score(records, rollouts, state or TrainerState(), **options))

    def sample(self, draws: Sequence[Draw]) -> tuple[list[Record], list[Rollout]]:
        """Each draw has its own seed, so its rollout doesn't depend on the others."""
        collected = self.part.collect(draws, self.serving)
        made_progress()
        return collected

    def score(
        self,
        records: Sequence[Record],
        rollouts: Sequence[Rollout],
        state: TrainerState,
        in_groups: bool = False,
        per_call: int | None = None,
        **hooks: Any,
    ) -> list[Row]:
        """`in_groups` lets a reward compare a prompt's replies. Without it, a reward gets `per_call` at most."""
        rewards, size = self.part.rewards, per_call or max(1, len(records))
        if in_groups:
            return score_whole_groups(rewards, records, rollouts, trainer_state=state, **hooks)
        calls = (slice(start, start + size) for start in range(0, max(1, len(records)), size))
        return [
            row for at in calls for row in rewards.score_rows(records[at], rollouts[at], trainer_state=state, **hooks)
        ]


def draws_for(prompts: Iterable[tuple[int, Record]], samples: Sequence[int], seed: int) -> list[Draw]:
    """A group for each numbered prompt. The seeds follow from those numbers, and not from the rank or the order."""
    return [Draw(record, number, derive_seed(seed, number, n)) for number, record in prompts for n in samples]
