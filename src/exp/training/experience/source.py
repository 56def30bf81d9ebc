"""Where training's batches come from: draw prompts, have the policy answer them, and score the replies.

A batch is launched, which samples it and starts its rewards, and later landed, which waits for its scores. With
`algo.lag=N` it lands N batches after it was launched. That schedule is fixed, and whatever learns from the scores does
so at the landing, so nothing depends on how long anything took.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import TrainerState
from trl import GRPOConfig

from exp.data.rows import Record
from exp.environments.collector import Draw
from exp.rewards.scoring import frozen_state
from exp.rollout.record import Rollout
from exp.rollout.settings import derive_seed
from exp.runs.compute import clock
from exp.runs.files import Row
from exp.tasks.actor import Actor
from exp.tasks.task import Task
from exp.training.arguments import data_seed
from exp.training.batch import Batch, own_share
from exp.training.experience.bounds import Bounds
from exp.training.experience.dynamic_sampling import DynamicSampler, DynamicSampling
from exp.training.experience.engines import Engine
from exp.training.experience.in_flight import InFlight, read_in_flight, write_in_flight
from exp.training.experience.lag import lag_of, samples_during_update
from exp.training.experience.monitor import Metrics, Monitor
from exp.user_code.timeouts import in_background


class BatchSource:
    """It knows no trainer, and keeps its own place in the data. Every rank has one, and makes the same calls.

    `state` is only for the rewards, which get it as `trainer_state`, and counts the steps and the tokens.
    """

    def __init__(self, task: Task, args: GRPOConfig, engine: Engine, metrics: Metrics) -> None:
        self.task, self.args, self.engine, self.metrics = task, args, engine, metrics
        self.accelerator, self.monitor = metrics.accelerator, Monitor(task, args, metrics)
        self.actor = Actor(task.training, engine.sampling)
        self.bounds = Bounds(task.rewards, task.job.config.bounds, task.job.warn)
        self.dynamic_sampler: DynamicSampler | None = None
        self.prompts_per_batch = args.generation_batch_size // args.num_generations
        self.batches_per_epoch = len(task.splits.train) // self.prompts_per_batch
        self.lag = lag_of(task.job.config)
        self.batches_left = 1  # that the run will still ask for, the next included
        self.in_flight: deque[InFlight] = deque()
        self.sampled_seconds = 0.0  # in which the engine worked for this rank's batches
        task.rewards.callers.has_lag = bool(self.lag)
        self._batches = 0  # drawn so far
        self._rounds = 0  # of sampling so far, which with dynamic sampling are more than the batches
        self._order: tuple[int, Tensor] | None = None  # an epoch, and its order of the training rows
        self._collecting: tuple[InFlight, Future[Counter[str]]] | None = None  # in the background
        self._new_weights: tuple[nn.Module, int] | None = None  # which the engine gets after that

    def sample_dynamically(self, settings: DynamicSampling) -> None:
        self.dynamic_sampler = DynamicSampler(settings, self.task, self.args, self.metrics, self.monitor)

    def take_weights(self, wrapped: nn.Module, step: int) -> None:
        """Sample from the policy as it is after so many optimizer steps."""
        self._new_weights = wrapped, step
        if not self._collecting:
            self.settle()

    def next_batch(self, state: TrainerState) -> Batch:
        """This rank's share of the replies to the next prompts, with their rewards."""
        self.settle()
        for restored in self.in_flight:
            self._go_on_with(restored, state)
        while len(self.in_flight) < max(1, min(1 + self.lag, self.batches_left)):
            rows, drawn = self.draw_prompts().tolist(), self.dynamic_sampler.latest if self.dynamic_sampler else None
            self.in_flight.append(flight := InFlight(rows, frozen_state(state) if self.lag else state, drawn))
            self._launch(flight, is_ahead=bool(self.lag))
        batch = self._land(flight := self.in_flight[0], state)
        self.in_flight.popleft()
        if self.dynamic_sampler and flight.drawn:
            batch = self.dynamic_sampler.replace_flat_groups(batch, flight.drawn, lambda r: self._extra_round(r, state))
        self.metrics.record(**self.bounds.update())
        lengths = self.accelerator.gather(batch.mask.sum(-1))
        return replace(batch, mean_length=(lengths.sum().clamp(min=1) / len(lengths)).expand(len(batch)))

    def settle(self) -> None:
        """Afterwards nothing is being sampled, and the engine has the latest weights. Rewards may still be running."""
        if self._collecting:
            (flight, collected), self._collecting = self._collecting, None
            clock.wait_for(collected.result)
            self._score_all(flight)
        if self._new_weights:
            self.engine.take_weights(*self._new_weights)
            self._new_weights = None

    def close(self) -> None:
        """The run has ended, perhaps with batches in flight."""
        for flight in self.in_flight:
            if flight.scores:
                flight.scores.abandon()

    # What a subclass may replace

    def draw_prompts(self) -> Tensor:
        """Rows of the training split. Their order follows from the seed and the epoch alone."""
        epoch, place = divmod(self._batches, self.batches_per_epoch)
        self._batches += 1
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, self.task.training.epoch_order(data_seed(self.args), epoch, self.args.shuffle_dataset)
        rows = self._order[1][place * self.prompts_per_batch :][: self.prompts_per_batch]
        return self.dynamic_sampler.draw(rows) if self.dynamic_sampler else rows

    def sample(self, prompts: Sequence[Record]) -> tuple[list[Record], list[Rollout]]:
        """A reply, or a whole episode, for each. If this is replaced, scoring waits for all of them."""
        return self.actor.sample(self._draws(prompts))

    def score(self, records: Sequence[Record], rollouts: Sequence[Rollout], state: TrainerState) -> list[Row]:
        """If this is replaced, it is called at the landing, and no reward runs ahead of it."""
        return self.actor.score(records, rollouts, state, in_groups=True, log_metric=self.monitor.log_metric)

    def _is_replaced(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(BatchSource, method)

    # A batch's way

    def _launch(self, flight: InFlight, is_ahead: bool) -> None:
        """Remote samplers work while this process goes on, unless the batch is the next to land."""
        self.settle()
        prompts = [self.task.splits.train[row] for row in self._own_rows(flight.rows)]
        if self._is_replaced("sample") or self._is_replaced("score"):
            with clock.during("sampling"):
                flight.records, flight.rollouts = self.sample(prompts)
            self._score_all(flight)
            return
        draws = self._draws(prompts)
        flight.scores = self.actor.start_scoring(draws, flight.state, in_groups=True, is_ahead=is_ahead)
        is_later = is_ahead and flight is not self.in_flight[0]
        if not (is_later and self.engine.is_remote and samples_during_update(self.task)):
            self._collect(flight, draws)
            self._score_all(flight)
            return
        if self.task.job.config.env and (next_scores := self.in_flight[0].scores):
            with clock.during("rewards"):  # first, since they and the environment share the global generators
                next_scores.call_in_line()
        self._collecting = flight, in_background(lambda: self._collect(flight, draws))[1]

    def _draws(self, prompts: Sequence[Record]) -> list[Draw]:
        """A reply's seed depends on its place in the batch, and not on the rank."""
        first, size, number = self.accelerator.process_index * len(prompts), self.args.num_generations, self._rounds
        self._rounds += 1
        return [
            Draw(self.task.training.current_record(prompt), n // size, derive_seed(self.args.seed, number, n))
            for n, prompt in enumerate(prompts, first)
        ]

    def _collect(self, flight: InFlight, draws: Sequence[Draw]) -> Counter[str]:
        """Returns its seconds, by phase."""
        before = clock.seconds()
        with clock.during("sampling"):
            flight.records, flight.rollouts = self.actor.sample(draws, flight.scores)
        spent = clock.seconds() - before
        self.sampled_seconds += spent["sampling"]
        return Counter({phase: spent[phase] for phase in ("sampling", "tools")})

    def _score_all(self, flight: InFlight) -> None:
        """Start those rewards that may run ahead, and have not yet begun."""
        if not (flight.scores or self._is_replaced("score")):
            draws = [Draw(record, r.group, 0) for record, r in zip(flight.records, flight.rollouts, strict=True)]
            flight.scores = self.actor.start_scoring(draws, flight.state, in_groups=True, is_ahead=bool(self.lag))
        if flight.scores:
            with clock.during("rewards"):
                flight.scores.add_all(flight.records, flight.rollouts)

    def _land(self, flight: InFlight, state: TrainerState, is_extra_round: bool = False) -> Batch:
        records, rollouts, monitor = flight.records, flight.rollouts, self.monitor
        with clock.during("sampling"), nullcontext() if self.engine.is_remote else clock.idling():  # for other ranks
            monitor.observe_rollouts(records, rollouts, state, is_extra_round)
        with clock.during("rewards"):
            own = (
                flight.scores.result(monitor.log_metric)
                if flight.scores
                else self.score(records, rollouts, flight.state)
            )
            with clock.idling():
                samples = [{**row, "policy_step": flight.state.global_step} for row in gather_object(own)]
        monitor.observe_samples(samples, [int(self.task.splits.train_ids[row]) for row in flight.rows], is_extra_round)
        self.bounds.observe(samples)
        rewards = own_share(self._reward_table(samples), self.accelerator)
        return Batch.of(rollouts, rewards, without_cut=self.args.mask_truncated_completions)

    def _extra_round(self, rows: Tensor, state: TrainerState) -> Batch:
        """It follows from the scores that have just landed, so it is sampled now, by the latest weights."""
        self._launch(flight := InFlight(rows.tolist(), state), is_ahead=False)
        return self._land(flight, state, is_extra_round=True)

    def _own_rows(self, rows: list[int]) -> list[int]:
        return own_share(torch.tensor(rows).repeat_interleave(self.args.num_generations), self.accelerator).tolist()

    def _reward_table(self, samples: Sequence[Row]) -> Tensor:
        """[replies, 1 + rewards]: the total that is trained on, then each reward. In float64 until they are centred."""
        scores = [[self.bounds.total(sample), *sample["rewards"].values()] for sample in samples]
        known = [[math.nan if None in (row[0], score) else score for score in row] for row in scores]
        return torch.tensor(known, dtype=torch.float64, device=self.accelerator.device)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self._batches, "rounds": self._rounds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches, self._rounds = state["batches"], state["rounds"]

    def save_in_flight(self, checkpoint: Path) -> None:
        if self.lag:
            write_in_flight(self._in_flight_file(checkpoint), self.in_flight, self._stored_records)

    def load_in_flight(self, checkpoint: Path, state: TrainerState) -> None:
        if self.lag:
            self.in_flight.extend(read_in_flight(self._in_flight_file(checkpoint), state, self._stored_records))

    def forget_replies(self) -> None:
        """The prompts in flight are to be answered anew, by a branch that samples otherwise."""
        for flight in self.in_flight:
            flight.records, flight.rollouts = [], []

    def _go_on_with(self, flight: InFlight, state: TrainerState) -> None:
        """Only one that comes from a checkpoint lacks anything."""
        if not flight.rollouts:
            flight.state = frozen_state(state)
            self._launch(flight, is_ahead=True)
        elif not flight.scores:
            self._score_all(flight)

    def _in_flight_file(self, checkpoint: Path) -> Path:
        return checkpoint / f"in_flight_rank{self.accelerator.process_index}.json"

    def _stored_records(self, rows: list[int]) -> list[Record]:
        return [self.task.training.stored_record(row) for row in self._own_rows(rows)]
