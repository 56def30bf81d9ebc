"""`algo.dynamic_sampling` (DAPO, Yu et al., 2025): spend samples on prompts whose replies differ in reward.

A group is flat if its rewards are all equal, so that it teaches nothing. Such groups are replaced, and their prompts
may be skipped later. Every decision follows from the rewards of all ranks, so all ranks draw the same prompts.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Annotated, Any

import torch
from accelerate.utils import gather_object
from pydantic import Field, NonNegativeInt
from torch import Tensor
from trl import GRPOConfig

from exp.config.parse import parse
from exp.config.parts import about_part, sources_of
from exp.config.scale import BatchPlan
from exp.config.schema import RunConfig, Section
from exp.config.suggest import did_you_mean
from exp.errors import UserError
from exp.rollout.settings import derive_seed
from exp.tasks.part import Line, Part
from exp.tasks.task import Task
from exp.training.arguments import data_seed
from exp.training.batch import Batch
from exp.training.experience.monitor import Metrics, Monitor

KEY = "algo.dynamic_sampling"
_SKIPPING = -2  # keeps these seeds apart from those of the samples


class DynamicSampling(Section):
    rounds: NonNegativeInt = 0
    """The most extra rounds of sampling for one batch, in which new prompts replace the groups with equal rewards. No
    round is larger than the batch, so 3 costs at most four times the samples. In a mix, a replacement comes from the
    same source. Groups that are left when the rounds run out stay in the batch.
    """
    skip: Annotated[float, Field(ge=0, le=0.99)] = 0.0
    """The chance of passing over a prompt whose last group had equal rewards. It costs no samples, but starts only with
    the second pass over the data. The logged rewards count the skipped prompts too, by an unbiased but noisy estimate.
    It can't be used with a curriculum.
    """
    reward: str | None = None
    """The reward that decides whether a group's scores are equal. `null` takes the weighted sum, less the rewards that
    look only at form, such as `format`.
    """

    @classmethod
    def of(cls, given: "DynamicSampling | None") -> "DynamicSampling":
        """A subclass that hands its `**kwargs` on gives a plain dict."""
        return parse(cls, dict(given or {}), KEY)

    @property
    def is_on(self) -> bool:
        return bool(self.rounds or self.skip)

    def check(self, config: RunConfig, batch: BatchPlan) -> None:
        if self.is_on and batch.group_size < 2:
            raise UserError(
                f"{KEY} compares the replies to one prompt, and trainer.num_generations=1 samples only one. "
                "Set trainer.num_generations to 2 or more."
            )
        if self.reward is not None and self.reward not in config.reward:
            raise UserError(
                f"{KEY}.reward={self.reward} is not one of the run's rewards ({', '.join(config.reward)})."
                f"{did_you_mean(self.reward, config.reward)}"
            )

    def check_task(self, task: Task) -> None:
        for name, part in task.training_parts.items():
            if self.skip and part.splits.curriculum:
                problem = f"{name or 'dataset'}.curriculum keeps changing the prompts that {KEY}.skip would remember."
                raise UserError(about_part(name, f"{problem} Turn one of them off."))

    def describe(self, task: Task, batch: BatchPlan, epochs: float) -> list[Line]:
        """`epochs` is how often the run would go through its prompts without any of this."""
        rounds = "1 extra round" if self.rounds == 1 else f"{self.rounds} extra rounds"
        texts = []
        if self.rounds:
            texts.append(f"flat groups are replaced, in at most {rounds} of up to {batch.per_generation} replies")
        if self.skip:
            texts.append(f"a prompt whose last group was flat is skipped {self.skip:.0%} of the time")
        if texts and self.reward:
            texts.append(f"reward.{self.reward} decides whether a group is flat")
        lines = [("dynamic", "; ".join(texts))] if texts else []
        if self.skip and _most_passes(task, epochs) * (1 + self.rounds) <= 1:
            text = f"{KEY}.skip has no effect, since this run draws no prompt twice."
            lines.append(("note", text))
        return lines


def _most_passes(task: Task, epochs: float) -> float:
    return epochs * max(map(task.training.passes_per_epoch, task.training_parts.values()))


@dataclass(frozen=True)
class DrawnPrompt:
    """A prompt, and what it says of the one whose turn it was, which may have been skipped."""

    row: int  # in the task's training split
    source: int
    remembered: Tensor | None = None  # the mean rewards of the last group of the prompt whose turn it was, if flat
    weight: float = 1.0  # 0 if that prompt was skipped, or else one over the chance that it was not

    def estimate(self, rewards: Tensor) -> Tensor:
        """The mean rewards of the prompt whose turn it was, from those of the prompt that was drawn.

        This is the difference estimator of survey sampling. It is unbiased however stale the memory is.
        """
        if self.remembered is None:
            return rewards
        if not self.weight:
            return self.remembered
        known = self.remembered.where(~self.remembered.isnan(), rewards)
        return known + self.weight * (rewards - known)


@dataclass(frozen=True)
class DrawnRound:
    prompts: list[DrawnPrompt]
    turns: int  # how many were drawn or skipped for it


class PromptQueue:
    """Each source's prompts, in the order of the run's epochs. It is the same on every rank."""

    def __init__(self, task: Task, seed: int, shuffle: bool, skip: float) -> None:
        self._task, self._seed, self._shuffle, self._skip = task, seed, shuffle, skip
        self._ends = torch.tensor([len(part.splits.train) for part in task.training_parts.values()]).cumsum(0)
        self._orders = [(0, self._order(source, 0)) for source in range(len(self._ends))]
        self._turns = [0] * len(self._ends)
        # For each prompt whose last group was flat, that group's mean of the total and of each reward.
        self._flat = torch.full((len(task.splits.train) if skip else 0, 1 + len(task.rewards.each)), torch.nan)

    @property
    def turns(self) -> int:
        """How many prompts have been drawn or skipped."""
        return sum(self._turns)

    def sources_of(self, rows: Tensor) -> Tensor:
        return torch.bucketize(rows, self._ends, right=True)

    def draw(self, source: int) -> DrawnPrompt:
        row = first = self._next(source)
        if not self._was_flat(first):
            return DrawnPrompt(row, source)
        weight = 1 / (1 - self._skip)
        while self._was_flat(row) and self._chance(source) < self._skip:
            row, weight = self._next(source), 0.0
        return DrawnPrompt(row, source, self._flat[first].clone(), weight)

    def remember(self, row: int, rewards: Tensor, is_flat: bool) -> None:
        if self._skip:
            self._flat[row] = rewards if is_flat else torch.nan

    def state_dict(self) -> dict[str, Any]:
        return {"turns": list(self._turns), "flat": self._flat.numpy().copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._turns = list(state["turns"])
        if state["flat"].shape == self._flat.shape:  # a branch may have other rewards
            self._flat = torch.tensor(state["flat"])

    def _next(self, source: int) -> int:
        epoch, place = divmod(self._turns[source], len(self._orders[source][1]))
        if self._orders[source][0] != epoch:
            self._orders[source] = epoch, self._order(source, epoch)
        self._turns[source] += 1
        return int(self._orders[source][1][place])

    def _order(self, source: int, epoch: int) -> Tensor:
        rows = self._task.training.epoch_order(self._seed, epoch, self._shuffle)
        return rows[self.sources_of(rows) == source]

    def _was_flat(self, row: int) -> bool:
        return bool(self._skip and not self._flat[row, 0].isnan())

    def _chance(self, source: int) -> float:
        return random.Random(derive_seed(self._seed, _SKIPPING, source, self._turns[source])).random()


@dataclass(frozen=True)
class SampledGroup:
    prompt: DrawnPrompt
    rewards: Tensor  # the mean of the total, and of each reward
    is_flat: bool
    round: int
    place: int  # among its round's groups


class DynamicSampler:
    def __init__(
        self, settings: DynamicSampling, task: Task, args: GRPOConfig, metrics: Metrics, monitor: Monitor
    ) -> None:
        self._settings, self._task, self._metrics, self._monitor = settings, task, metrics, monitor
        self._accelerator, self._size = metrics.accelerator, args.num_generations
        self._unit = smallest_round(args.generation_batch_size, self._size, self._accelerator.num_processes)
        self._queue = PromptQueue(task, data_seed(args), args.shuffle_dataset, settings.skip)
        self._deciding = [_deciding_columns(settings, task, part, args) for part in task.training_parts.values()]
        self.latest = DrawnRound([], 0)

    def draw(self, planned: Tensor) -> Tensor:
        """For each row that a plain run would take now, the next one of the same source."""
        return self._draw(self._queue.sources_of(planned).tolist())

    def replace_flat_groups(self, batch: Batch, drawn: DrawnRound, roll_out: Callable[[Tensor], Batch]) -> Batch:
        """`roll_out` samples and scores a group for each row. Flat groups that outlast the rounds teach nothing."""
        first, earlier_turns = self._groups_of(batch, drawn, 0), self._queue.turns - drawn.turns
        kept, seen = list(first), list(first)
        for number in range(1, self._settings.rounds + 1):
            if not (sources := next_round(kept, seen, self._unit)):
                break
            more = roll_out(self._draw(sources))
            groups = self._groups_of(more, self.latest, number)
            kept, seen = refilled(kept, groups), seen + groups
            batch = self._with_replacements(batch, more, kept, number)
        self._record(first, kept, seen, self._queue.turns - earlier_turns)
        return self._without_flat_groups(batch, kept) if self._settings.rounds else batch

    def _without_flat_groups(self, batch: Batch, kept: Sequence[SampledGroup]) -> Batch:
        """Those that found no replacement would be trained on the rewards that didn't decide, such as length alone."""
        if not self._task.job.config.dataset.rules.is_flat_by_task:
            return batch
        start = self._accelerator.process_index * len(batch)
        groups = [kept[(start + reply) // self._size] for reply in range(len(batch))]
        is_flat = torch.tensor([g.is_flat and self._deciding[g.prompt.source] != [0] for g in groups])
        is_flat = is_flat.to(batch.rewards.device)
        each = batch.each_reward.masked_fill(is_flat[:, None], 0)
        return replace(batch, rewards=batch.rewards.masked_fill(is_flat, 0), each_reward=each)

    def state_dict(self) -> dict[str, Any] | None:
        """It is the same on all ranks, so one saves it."""
        return self._queue.state_dict() if self._accelerator.is_main_process else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._queue.load_state_dict(gather_object([state])[0])

    def _draw(self, sources: Sequence[int]) -> Tensor:
        earlier_turns, prompts = self._queue.turns, [self._queue.draw(source) for source in sources]
        self.latest = DrawnRound(prompts, self._queue.turns - earlier_turns)
        return torch.tensor([prompt.row for prompt in prompts])

    def _groups_of(self, batch: Batch, drawn: DrawnRound, number: int) -> list[SampledGroup]:
        """The groups of all ranks."""
        table = self._accelerator.gather(torch.cat([batch.rewards[:, None], batch.each_reward], 1)).cpu()
        groups = []
        for place, (prompt, rewards) in enumerate(zip(drawn.prompts, table.split(self._size), strict=True)):
            deciding = rewards[:, self._deciding[prompt.source]]
            groups.append(group := SampledGroup(prompt, self._means(rewards), is_flat(deciding), number, place))
            if (~deciding.isnan()).sum(0).max() > 1:  # a judge that was down says nothing about the prompt
                self._queue.remember(prompt.row, group.rewards, group.is_flat)
        return groups

    def _means(self, rewards: Tensor) -> Tensor:
        """A group's mean rewards as they are logged, which is without the bounds' terms in the total."""
        each, factors = rewards[:, 1:], rewards.new_tensor([reward.factor for reward in self._task.rewards.each])
        totals = (each * factors).nansum(-1).where(~rewards[:, 0].isnan(), torch.nan)
        return torch.cat([totals[:, None], each], 1).nanmean(0).float()

    def _with_replacements(self, batch: Batch, more: Batch, kept: Sequence[SampledGroup], number: int) -> Batch:
        """A replacement takes the flat group's place, which may be on other ranks than those that sampled it."""
        if all(group.round != number for group in kept):
            return batch
        more, start = more.of_all_ranks(self._accelerator), self._accelerator.process_index * len(batch)
        order = []
        for reply in range(len(batch)):
            slot, within = divmod(start + reply, self._size)
            order.append(len(batch) + kept[slot].place * self._size + within if kept[slot].round == number else reply)
        return Batch.join([batch, more]).select(order)

    def _record(
        self, first: Sequence[SampledGroup], kept: Sequence[SampledGroup], seen: Sequence[SampledGroup], turns: int
    ) -> None:
        measures = {
            "frac_flat": _flat_share(first),
            "frac_flat_kept": _flat_share(kept),
            "extra_rounds": seen[-1].round,
            "extra_samples": (len(seen) - len(first)) * self._size,
            "skipped_prompts": turns - len(seen),
        }
        self._metrics.record(**{f"sampling/{name}": value for name, value in measures.items()})
        self._metrics.unlogged["sampling/epochs"] = [self._queue.turns / len(self._task.splits.train)]
        self._correct_rewards("", first)
        for source, name in enumerate(sources_of(self._task.job.config)):
            if own := [group for group in first if group.prompt.source == source]:
                self._metrics.record(**{f"sources/{name}/sampling/frac_flat": _flat_share(own)})
                self._correct_rewards(f"sources/{name}/", own)
        index = {(group.round, group.place): n for n, group in enumerate(seen)}
        self._monitor.observe_rounds([group.round for group in seen], [index[g.round, g.place] for g in kept])

    def _correct_rewards(self, prefix: str, groups: Sequence[SampledGroup]) -> None:
        """Skipping leaves out the easiest and the hardest prompts, and the logged means must count them too."""
        if all(group.prompt.remembered is None for group in groups):
            return
        names = ["reward", *(f"rewards/{reward.name}/mean" for reward in self._task.rewards.each)]
        as_drawn = torch.stack([group.rewards for group in groups]).nanmean(0)
        estimates = torch.stack([group.prompt.estimate(group.rewards) for group in groups]).nanmean(0)
        for name, was_logged, estimate in zip(names, ~as_drawn.isnan(), estimates.tolist(), strict=True):
            if was_logged:
                self._metrics.unlogged[prefix + name][-1] = estimate


def is_flat(rewards: Tensor) -> bool:
    """Whether no column of [samples, rewards] has two scores that differ. NaN is no score."""
    return not (rewards.nan_to_num(-math.inf).amax(0) > rewards.nan_to_num(math.inf).amin(0)).any()


def next_round(kept: Sequence[SampledGroup], seen: Sequence[SampledGroup], unit: int) -> list[int]:
    """The source of each prompt to try: as many as should fill the batch, going by how many were flat so far."""
    missing = [group.prompt.source for group in kept if group.is_flat]
    useful = [not group.is_flat for group in seen if group.prompt.source in missing]
    wanted = len(missing) * (len(useful) + 1) / (sum(useful) + 1)
    return list(islice(cycle(missing), min(len(kept), math.ceil(wanted / unit) * unit)))


def refilled(kept: Sequence[SampledGroup], more: Sequence[SampledGroup]) -> list[SampledGroup]:
    """Each flat group gives way to the first of `more` that is from its source and not flat."""
    spare, result = [group for group in more if not group.is_flat], []
    for group in kept:
        fits = (n for n, other in enumerate(spare) if group.is_flat and other.prompt.source == group.prompt.source)
        result.append(group if (n := next(fits, None)) is None else spare.pop(n))
    return result


def smallest_round(replies: int, group_size: int, ranks: int) -> int:
    """In groups. All ranks get equal shares, and a reward sees groups as whole as in a batch of so many `replies`."""
    piece = math.gcd(replies // ranks, group_size)
    return math.lcm(ranks * piece, group_size) // group_size


def _deciding_columns(settings: DynamicSampling, task: Task, part: Part, args: GRPOConfig) -> list[int]:
    """The rewards that decide whether a group of this source is flat. Column 0 is the total, and each follows."""
    rewards = list(enumerate(task.rewards.each, 1))
    if settings.reward in part.settings.reward:
        return [column for column, reward in rewards if reward.name == settings.reward]
    counted = [(column, r) for column, r in rewards if (r.factor or r.bound) and r.name in part.settings.reward]
    of_the_task = [column for column, reward in counted if reward.factor and not reward.function.shapes]
    if (
        of_the_task
        and any(reward.function.shapes for _, reward in counted)
        and task.job.config.dataset.rules.is_flat_by_task
    ):
        return of_the_task
    if args.multi_objective_aggregation == "normalize_then_sum":  # GDPO compares each reward alone
        return [column for column, reward in rewards if reward.factor or reward.bound]
    return [0]


def _flat_share(groups: Sequence[SampledGroup]) -> float:
    return sum(group.is_flat for group in groups) / len(groups)
