"""Replies with their scores: those of the dataset, and the model's own."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import Dataset
from transformers import PreTrainedModel, TrainerState

from exp.algos.ric.steering import frontier_target
from exp.data.chat.prompting import Steering
from exp.data.records import TEMPLATE_OPTIONS
from exp.data.rows import Record
from exp.data.splits import Splits
from exp.environments.collector import Draw
from exp.rollout.record import Request, Rollout
from exp.rollout.settings import Sampling, Stopper, derive_seed
from exp.runs.files import Row
from exp.tasks.journal import in_pieces
from exp.tasks.task import Task

_PROMPTS_IN_A_PIECE = 64  # for each rank


def round_sampling(task: Task) -> Sampling:
    return replace(task.eval_sampling, temperature=1.0)


@dataclass(frozen=True)
class Labeller:
    """Its methods are for every rank, and each gets all rows."""

    task: Task
    prompts: Splits  # the dataset as other algorithms read it
    replies: tuple[str, ...]  # the columns that hold them
    held_out: Dataset  # the held-out prompts, with the dataset's replies

    @property
    def records(self) -> Dataset:
        return self.task.splits.train

    def given(self, file: Path) -> list[Row]:
        score = partial(self._score_given, self.records)
        return self._on_all_ranks(file, len(self.records), score, "scoring the dataset's replies")

    def given_held_out(self, file: Path) -> list[Row]:
        score = partial(self._score_given, self.held_out)
        return self._on_all_ranks(file, len(self.held_out), score, "scoring the held-out replies")

    def sampled(self, file: Path, model: PreTrainedModel, steering: Steering, number: int, count: int) -> list[Row]:
        """Round `number`'s replies, asked for at the frontier."""
        seed = self.task.job.config.seed
        order = random.Random(derive_seed(seed, number)).sample(range(len(self.records)), len(self.records))
        sampling = round_sampling(self.task)

        def sample(places: Sequence[int]) -> list[Row]:
            draws = [Draw(self.records[order[n % len(order)]], n, derive_seed(seed, number, n)) for n in places]
            targets = [frontier_target(steering, random.Random(draw.seed)) for draw in draws]
            requests = [self._request(draw, steering, target) for draw, target in zip(draws, targets, strict=True)]
            rollouts = self.task.sampler.sample(model, requests, sampling)
            rows = self._score([draw.record for draw in draws], rollouts)
            return [{**row, "desired": steering.rewards(target)} for row, target in zip(rows, targets, strict=True)]

        return self._on_all_ranks(file, count, sample, f"sampling round {number}")

    def _request(self, draw: Draw, steering: Steering, target: Sequence[float]) -> Request:
        encoder = self.task.dataset.encoder.for_record(draw.record)
        return Request(tuple(encoder.encode(steering.prompt(draw.record["prompt"], target))), 0, draw.seed)

    def _score_given(self, dataset: Dataset, places: Sequence[int]) -> list[Row]:
        """A reply is cut as a sampled one would be, and scored then: its label describes the text that is learnt."""
        stopper = Stopper(self.task.policy.tokenizer, self.task.eval_sampling)
        records, rollouts = [], []
        for record in (dataset[place] for place in places):
            encoder = self.task.dataset.encoder.for_record(record)
            request = Request(tuple(encoder.encode(record["prompt"])), 0, 0)
            for column in self.replies:
                records.append(record)
                rollouts.append(stopper.finish(request, encoder.encode_column(record, column)))
        return self._score(records, rollouts)

    def _score(self, records: Sequence[Record], rollouts: Sequence[Rollout]) -> list[Row]:
        """Rewards read the prompt without the scores that were asked for."""
        plain = (self.task.dataset.encoder.for_record(record).render(record["prompt"]) for record in records)
        rollouts = [replace(rollout, prompt_text=text) for rollout, text in zip(rollouts, plain, strict=True)]
        rows = self.task.rewards.score_rows(records, rollouts, trainer_state=TrainerState())
        options = ({TEMPLATE_OPTIONS: r[TEMPLATE_OPTIONS]} if r.get(TEMPLATE_OPTIONS) else {} for r in records)
        return [
            {**row, **its_options, "ids": list(rollout.completion_ids)}
            for row, its_options, rollout in zip(rows, options, rollouts, strict=True)
        ]

    def _on_all_ranks(self, file: Path, count: int, work: Callable[[range], list[Row]], label: str) -> list[Row]:
        ranks = PartialState()

        def piece(number: int) -> list[Row]:
            start = (number * ranks.num_processes + ranks.process_index) * _PROMPTS_IN_A_PIECE
            return list(gather_object(work(range(start, min(count, start + _PROMPTS_IN_A_PIECE)))))

        return in_pieces(self.task, file, math.ceil(count / _PROMPTS_IN_A_PIECE / ranks.num_processes), piece, label)
