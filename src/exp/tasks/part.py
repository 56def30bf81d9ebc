"""One dataset of a task, with the way in which it is prompted, sampled and scored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor
from transformers import TrainerState

from exp.config.parts import PartSettings, data_key, working_on
from exp.config.scale import samples_per_prompt
from exp.data.chat.encoding import PromptEncoder
from exp.data.chat.prompting import Prompting, prompting_folder
from exp.data.overlap import keys_of
from exp.data.rows import Record
from exp.data.splits import Splits
from exp.environments.collector import Draw, OnCollected, RolloutCollector
from exp.job import Job
from exp.models.policy import PolicyLoader
from exp.progress import made_progress
from exp.rewards.combined import Rewards
from exp.rewards.missing import check_answered, with_held_out_totals
from exp.rollout.record import Rollout
from exp.rollout.sampler import Sampler
from exp.rollout.settings import Sampling, derive_seed
from exp.runs.files import Row
from exp.runs.metrics import is_trainer_metric
from exp.runs.terminal.console import showing_progress
from exp.tasks.actor import Actor, Policy, Serving, draws_for
from exp.tasks.scores import Evaluation
from exp.user_code.calls import copied, exits_as_errors

Line = tuple[str, str]  # of the plan: a label and its text
HeldOutLoss = Callable[[Sequence[Rollout]], list[float]]  # each reply's; called on every rank


@dataclass(frozen=True)
class Part:
    """A plain dataset, a source of a mix, or a named set. The job, policy and sampler are the whole task's."""

    job: Job
    policy: PolicyLoader
    sampler: Sampler
    settings: PartSettings
    collector: RolloutCollector
    splits: Splits
    rewards: Rewards
    eval_sampling: Sampling
    warnings: tuple[str, ...] = ()  # for the plan
    avoided_questions: frozenset[int] = frozenset()  # which a curriculum may not pose
    held_out_loss: HeldOutLoss | None = None  # where there is no reward, minus this stands for it

    @property
    def encoder(self) -> PromptEncoder:
        return self.collector.encoder

    @property
    def expects_an_end(self) -> bool:
        """A base model that continues plain text has no reason to stop."""
        return self.encoder.chat or bool(self.eval_sampling.stop_strings)

    @property
    def longest_reply(self) -> int:
        """As far as is known beforehand, which leaves out an environment's own text."""
        return (self.job.config.env.max_turns if self.job.config.env else 1) * self.settings.reply_limit

    @property
    def is_open_ended(self) -> bool:
        """Whether the policy may come to read more than its rows hold."""
        return bool(self.job.config.env or self.splits.curriculum)

    def without_held_out(self, others: Mapping[str, "Part"]) -> "Part":
        """A copy that doesn't train on what `others` hold out. Their keys are the reasons that the plan gives."""
        splits = self.splits
        for reason, other in others.items():
            splits = splits.without(other.splits.held_out_questions, reason)
        avoided = frozenset(int(key) for other in others.values() for key in other.splits.held_out_questions)
        return replace(self, splits=splits, avoided_questions=avoided if splits.curriculum else frozenset())

    def passes_per_epoch(self, part: "Part") -> float:
        """How often an epoch goes through the rows of that part, which only a mix makes other than once."""
        return 1

    def epoch_order(self, seed: int, epoch: int, shuffle: bool) -> Tensor:
        """Places in `splits.train`, as many as it has. They follow from the arguments alone."""
        if not shuffle:
            return torch.arange(len(self.splits.train))
        return torch.randperm(len(self.splits.train), generator=torch.Generator().manual_seed(derive_seed(seed, epoch)))

    def stored_record(self, row: int) -> Record:
        return self.splits.train[row]

    def current_record(self, record: Record) -> Record:
        """The training record as it stands now, which a curriculum decides."""
        if not self.splits.curriculum:
            return record
        with working_on(self.settings.key), exits_as_errors(f"{data_key()}.curriculum"):
            return self.splits.curriculum.pose(record, self._may_train_on)

    def _may_train_on(self, record: Record) -> bool:
        config, length = self.settings.dataset, len(self.encoder.for_record(record).encode(record["prompt"]))
        most = min(filter(None, [config.max_prompt_tokens, self.collector.room]), default=length)
        keys = keys_of(record["prompt"], config.rules)
        is_held_out = record["prompt"] in self._held_out_prompts or not self.avoided_questions.isdisjoint(keys)
        return (config.min_prompt_tokens or 0) <= length <= most and not is_held_out

    @cached_property
    def _held_out_prompts(self) -> list[Any]:
        return [record["prompt"] for record in self.splits.held_out]

    def observe(self, samples: Sequence[Row]) -> dict[str, float]:
        """Tell a curriculum how a batch went. Returns its metrics."""
        if not (self.splits.curriculum and samples):
            return {}
        metrics = self.splits.curriculum.observe(copied([sample.get("metrics", {}) for sample in samples]))
        rewards = samples[0]["rewards"]
        return {f"curriculum/{n}" if is_trainer_metric(n, rewards) else n: value for n, value in metrics.items()}

    def collect(
        self, draws: Sequence[Draw], sampling: Serving, on_finish: OnCollected | None = None
    ) -> tuple[list[Record], list[Rollout]]:
        with sampling() as sample:
            return self.collector.collect(draws, sample, on_finish)

    def evaluate_held_out(self, model: Policy, state: TrainerState) -> Evaluation:
        rows = self.sample_and_score(model, self.splits.held_out, self.splits.held_out_ids, state)
        return Evaluation.of(rows, self.rewards.ranges)

    def sample_and_score(self, model: Policy, prompts: Dataset, ids: Sequence[int], state: TrainerState) -> list[Row]:
        """Sample as evaluation does. Each rank takes a share of the prompts, and gets the rows of all."""
        ranks, samples = PartialState(), samples_per_prompt(self.settings.eval)
        mine = ((ids[n], prompts[n]) for n in range(ranks.process_index, len(prompts), ranks.num_processes))
        draws = draws_for(mine, range(samples), self.settings.eval.seed)
        replies = f"{len(prompts) * samples} replies{self.settings.name and f' of {self.settings.name}'}"
        with showing_progress(self.job.console, replies, len(draws)) as advance:
            _, rollouts, rows = Actor.of(self, model, self.eval_sampling, advance).roll_out(draws, state)
        rows = [{"prompt_id": draw.group, **row} for draw, row in zip(draws, rows, strict=True)]
        for row, loss in zip(rows, self.held_out_loss(rollouts), strict=True) if self.held_out_loss else ():
            row["metrics"] = {"loss": loss, **row.get("metrics", {})}
        rows = sorted(gather_object(rows), key=lambda row: row["prompt_id"])
        made_progress()
        self.rewards.check_scored(rows)
        for reward in self.rewards.each:
            check_answered(reward.name, rows)
        rows = with_held_out_totals(self.rewards.each, rows, samples)
        return [{**row, "reward": -row["metrics"]["loss"]} for row in rows] if self.held_out_loss else rows

    def sample_from_training(self, model: Policy, count: int) -> list[Row]:
        """Scored replies to so many prompts, spread over the data. Called on every rank."""
        prompts = self.splits.train or self.splits.held_out
        spread = range(0, len(prompts), max(1, len(prompts) // count))[:count]
        return self.sample_and_score(model, prompts.select(spread), spread, TrainerState())

    def save_prompting(self, model_folder: Path) -> None:
        folder = prompting_folder(model_folder, self.settings.name)
        folder.mkdir(parents=True, exist_ok=True)
        Prompting(self.splits.frame, self.eval_sampling.stop_strings).save(folder, self.settings.dataset)

    def describe(self, label: str = "data", *more: str) -> list[Line]:
        """For the plan: where its rows come from, how they are split and prompted, and then `more`."""
        stops = ", ".join(map(repr, self.eval_sampling.stop_strings))
        prompts = f"prompts go in {self.encoder.describe()}" + (f"; a reply stops at {stops}" if stops else "")
        name = f"{self.settings.name}: " if self.settings.name else ""
        return [(label, name + self.splits.origin), *(("", text) for text in (self.splits.describe(), prompts, *more))]


def with_stops(sampling: Sampling, generation_kwargs: dict[str, Any]) -> Sampling:
    ends, stops = (_as_list(generation_kwargs.get(name)) for name in ("eos_token_id", "stop_strings"))
    return replace(sampling, end_ids=sampling.end_ids | set(ends), stop_strings=(*sampling.stop_strings, *stops))


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
