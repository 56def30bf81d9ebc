"""The one way from prompts to scored replies. Training, evaluation, teachers and the audit all take it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from transformers import PreTrainedModel, TrainerState

from exp.data.rows import Record
from exp.environments.collector import Draw, OnCollected
from exp.job import Job
from exp.progress import made_progress
from exp.rewards.combined import PendingRows, Rewards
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
    def job(self) -> Job: ...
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
    on_reply: Callable[[], None] | None = None  # called as each one ends

    @classmethod
    def of(
        cls, part: Playable, policy: Policy, sampling: Sampling, on_reply: Callable[[], None] | None = None
    ) -> "Actor":
        if isinstance(policy, ServedPolicy):
            return cls(part, lambda: policy.serving(sampling), on_reply)
        return cls(part, lambda: part.sampler.serving(policy, sampling), on_reply)

    def roll_out(
        self, draws: Sequence[Draw], state: TrainerState | None = None, per_call: int | None = None, **options: Any
    ) -> ScoredRollouts:
        """A reward gets `per_call` replies at most."""
        if per_call:
            records, rollouts = self.sample(draws)
            calls = (slice(start, start + per_call) for start in range(0, len(records), per_call))
            rows = [row for at in calls for row in self.score(records[at], rollouts[at], state or TrainerState())]
            return ScoredRollouts(records, rollouts, rows)
        scores = self.start_scoring(draws, state or TrainerState(), **options)
        records, rollouts = self.sample(draws, scores)
        scores.add_all(records, rollouts)
        return ScoredRollouts(records, rollouts, scores.result())

    def start_scoring(self, draws: Sequence[Draw], state: TrainerState, **options: Any) -> PendingRows:
        """Of replies that are yet to be sampled. The `options` are those of `Scoring`."""
        records, groups = [draw.record for draw in draws], [draw.group for draw in draws]
        has_environment = self.part.job.config.env is not None
        return PendingRows(
            self.part.rewards, records, groups, trainer_state=state, has_environment=has_environment, **options
        )

    def sample(self, draws: Sequence[Draw], scores: PendingRows | None = None) -> tuple[list[Record], list[Rollout]]:
        """Each draw has its own seed, so its rollout doesn't depend on the others. `scores` gets each as it ends."""

        def on_finish(index: int, record: Record, rollout: Rollout) -> None:
            if self.on_reply:
                self.on_reply()
            if scores:
                scores.add(index, record, rollout)

        try:
            collected = self.part.collect(draws, self.serving, on_finish if scores or self.on_reply else None)
        except BaseException:
            if scores:
                scores.abandon()
            raise
        made_progress()
        return collected

    def score(
        self, records: Sequence[Record], rollouts: Sequence[Rollout], state: TrainerState, **options: Any
    ) -> list[Row]:
        return self.part.rewards.score_rows(records, rollouts, trainer_state=state, **options)


def draws_for(prompts: Iterable[tuple[int, Record]], samples: Sequence[int], seed: int) -> list[Draw]:
    """A group for each numbered prompt. The seeds follow from those numbers, and not from the rank or the order."""
    return [Draw(record, number, derive_seed(seed, number, n)) for number, record in prompts for n in samples]
