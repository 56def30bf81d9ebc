"""`dataset=mix`: several parts that are trained on as one. Each record and each row names its source."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from transformers import TrainerState

from exp.config.parts import sources_of
from exp.data.chat.encoding import PromptEncoder
from exp.data.digests import digest
from exp.data.mix import SOURCE, epoch_order
from exp.data.rows import Record
from exp.data.splits import Splits
from exp.environments.collector import Draw, OnCollected
from exp.job import Job
from exp.rewards.combined import RoutedRewards
from exp.rollout.record import Rollout
from exp.rollout.sampler import Sampler
from exp.rollout.settings import Sampling
from exp.runs.files import Row
from exp.tasks.actor import Policy, Serving
from exp.tasks.part import Line, Part
from exp.tasks.scores import Evaluation


@dataclass(frozen=True)
class Mix:
    """It has the methods by which training uses a `Part`, and hands each record or row to its source."""

    job: Job
    sampler: Sampler
    sources: Mapping[str, Part]  # by name
    rewards: RoutedRewards

    @cached_property
    def splits(self) -> Splits:
        """An index, with each record's source and row. `current_record` looks the record up."""
        return _index_of({name: source.splits for name, source in self.sources.items()})

    @property
    def eval_sampling(self) -> Sampling:
        """The sources differ only in where a reply ends, which `collect` sets for each of them."""
        sampling = next(iter(self.sources.values())).eval_sampling
        return replace(sampling, max_new_tokens=self.job.config.eval.max_new_tokens or 0)

    @property
    def shares(self) -> dict[str, float]:
        given = {n: s.share or len(self.sources[n].splits.train) for n, s in sources_of(self.job.config).items()}
        return {name: share / (sum(given.values()) or 1) for name, share in given.items()}

    def passes_per_epoch(self, part: Part) -> float:
        """Many, for a small source with a large share."""
        return len(self.splits.train) * self.shares[part.settings.name] / len(part.splits.train)

    def epoch_order(self, seed: int, epoch: int, shuffle: bool) -> Tensor:
        sizes = [len(source.splits.train) for source in self.sources.values()]
        return torch.from_numpy(epoch_order(sizes, list(self.shares.values()), epoch, seed if shuffle else None))

    def stored_record(self, row: int) -> Record:
        place = self.splits.train[row]
        return self.sources[place["source"]].stored_record(place["row"])

    def current_record(self, record: Record) -> Record:
        source = self.sources[record["source"]]
        return {**source.current_record(source.splits.train[record["row"]]), SOURCE: record["source"]}

    def collect(
        self, draws: Sequence[Draw], sampling: Serving, on_finish: OnCollected | None = None
    ) -> tuple[list[Record], list[Rollout]]:
        """Sources whose replies end alike are sampled together. Every rank enters each context, with draws or not."""
        collected: dict[int, tuple[Record, Rollout]] = {}
        for limits, names in self._by_limits().items():
            places = [place for place, draw in enumerate(draws) if draw.record[SOURCE] in names]
            encoder = cast(PromptEncoder, _EncoderBySource(self.sources))
            report = partial(_report_at, places, on_finish) if on_finish else None
            with sampling(**dict(limits)) as sample:
                collector = replace(self.sources[names[0]].collector, encoder=encoder)
                records, rollouts = collector.collect([draws[place] for place in places], sample, report)
            collected |= dict(zip(places, zip(records, rollouts, strict=True), strict=True))
        ordered = [collected[place] for place in range(len(draws))]
        return [record for record, _ in ordered], [rollout for _, rollout in ordered]

    def _by_limits(self) -> dict[tuple[tuple[str, Any], ...], list[str]]:
        groups: dict[tuple[tuple[str, Any], ...], list[str]] = defaultdict(list)
        for name, source in self.sources.items():
            length, stops = source.settings.training_limit, source.eval_sampling
            limits = {"max_new_tokens": length, "stop_strings": stops.stop_strings, "end_ids": stops.end_ids}
            groups[tuple(limits.items())].append(name)
        return groups

    def observe(self, samples: Sequence[Row]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, source in self.sources.items():
            own = source.observe([sample for sample in samples if sample["source"] == name])
            metrics |= {f"sources/{name}/{metric}": value for metric, value in own.items()}
        return metrics

    def evaluate_held_out(self, model: Policy, state: TrainerState) -> Evaluation:
        each = {name: source.evaluate_held_out(model, state) for name, source in self.sources.items()}
        rows = [self.rewards.row_from(name, row) for name, evaluation in each.items() for row in evaluation.rows]
        shares = self.shares if self.job.config.dataset.rules.weighs_sources else {}
        return Evaluation.of(rows, self.rewards.ranges).with_sources(each, shares)

    def sample_from_training(self, model: Policy, count: int) -> list[Row]:
        each = {name: source.sample_from_training(model, count) for name, source in self.sources.items()}
        return [self.rewards.row_from(name, row) for name, rows in each.items() for row in rows]

    def describe(self) -> list[Line]:
        lines = []
        for name, source in self.sources.items():
            limit, rewards = source.settings.training_limit, ", ".join(source.settings.reward)
            share = f"{self.shares[name]:.0%} of the prompts, with replies of at most {limit} tokens; " if limit else ""
            lines += source.describe("source", f"{share}scored by {rewards or 'the loss'}")
        return lines


@dataclass(frozen=True)
class _EncoderBySource:
    sources: Mapping[str, Part]

    def for_record(self, record: Record) -> PromptEncoder:
        return self.sources[record[SOURCE]].encoder.for_record(record)


def _report_at(places: Sequence[int], on_finish: OnCollected, index: int, record: Record, rollout: Rollout) -> None:
    on_finish(places[index], record, rollout)


def _index_of(sources: Mapping[str, Splits]) -> Splits:
    def places(side: str) -> Dataset:
        sizes = [len(getattr(splits, side)) for splits in sources.values()]
        rows = np.concatenate([np.arange(size) for size in sizes])
        return Dataset.from_dict({"source": np.repeat(list(sources), sizes), "row": rows})

    train, held_out = places("train"), places("held_out")
    return Splits(
        kind="prompt",
        train=train,
        held_out=held_out,
        train_ids=np.arange(len(train)),
        held_out_ids=list(range(len(held_out))),
        longest_prompt=max(splits.longest_prompt for splits in sources.values()),
        fingerprint=digest({name: splits.fingerprint for name, splits in sources.items()})[:16],
        whole_fingerprint=digest([(name, splits.whole_fingerprint) for name, splits in sources.items()]),
        train_questions=np.concatenate([splits.train_questions for splits in sources.values()]),
    )
