"""All of a run's rewards: called on a batch, logged under names that don't clash, and summed by weight."""

import copy
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from numbers import Real
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from exp.config.components import build, import_object
from exp.config.schema import JUDGE, Normalization, RewardConfig
from exp.data.mix import SOURCE
from exp.errors import UserCodeError, UserError
from exp.models.sharding import unsharded
from exp.progress import made_progress
from exp.rewards.missing import training_totals, weighted_sum
from exp.rewards.model import RewardModel
from exp.rewards.model_inputs import InputEncoder
from exp.rewards.protocol import Pooled
from exp.rewards.ranges import NO_RANGE, SHARE, Ranges, range_of_sum
from exp.rewards.reward import Reward
from exp.rewards.scoring import Callers, Route, Scoring
from exp.rollout.record import Exchange, Rollout
from exp.runs.metrics import is_trainer_metric

Record = Mapping[str, Any]
LogMetric = Callable[[str, float], None]
Scores = dict[str, float | None]  # reward name -> value; None where it declined to score


class Rewards:
    def __init__(self, rewards: Sequence[Reward], beside: "Rewards | None" = None) -> None:
        """`beside` holds other rewards of the same run."""
        self.each = list(rewards)
        self.callers: Callers = beside.callers if beside else Callers()
        self.callers.has_plain_functions |= any(not (r.function.is_built_in or r.function.is_async) for r in rewards)
        checkers = [reward.name for reward in rewards if reward.function.checks_answers]
        self._names: MetricNames = beside._names if beside else MetricNames([r.name for r in rewards], checkers)

    @classmethod
    def load(
        cls,
        configs: Mapping[str, RewardConfig],
        columns: Sequence[str],
        device: torch.device,
        timeout: float | None = None,
        loaded: Mapping[str, Reward] | None = None,
        has_bf16: bool = False,
    ) -> "Rewards":
        """Those in `loaded` are not loaded again."""
        with unsharded():
            rewards = [
                (loaded or {}).get(n) or Reward.load(n, c, device, timeout, has_bf16) for n, c in configs.items()
            ]
            for reward in rewards:
                reward.check_columns(columns)
            for function in (reward.function for reward in rewards):
                if function.source:
                    _ = function.model  # loads it, now that the cheap checks have passed
                    made_progress()
        return cls(rewards)

    @property
    def ranges(self) -> Ranges:
        total = range_of_sum((reward.factor, reward.range) for reward in self.each)
        shares = {pattern: SHARE for reward in self.each for pattern in reward.function.shares}
        return {"reward": total, **{f"rewards/{reward.name}": reward.range for reward in self.each}, **shares}

    def normalize(self, name: str, scale: Normalization) -> None:
        self.each = [replace(reward, scale=scale) if reward.name == name else reward for reward in self.each]

    def with_preference(self, preference: Mapping[str, float]) -> "Rewards":
        preferred = copy.copy(self)
        preferred.each = [replace(reward, share=preference.get(reward.name, 1.0)) for reward in self.each]
        return preferred

    def score(self, records: Sequence[Record], rollouts: Sequence[Rollout], **options: Any) -> list[Scores]:
        return [row["rewards"] for row in self.score_rows(records, rollouts, **options)]

    def score_rows(
        self,
        records: Sequence[Record],
        rollouts: Sequence[Rollout],
        log_metric: LogMetric | None = None,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """A row for each rollout, to be saved. The `options` are those of `Scoring`."""
        groups, has_environment = [r.group for r in rollouts], any(r.episode for r in rollouts)
        pending = PendingRows(self, records, groups, has_environment=has_environment, **options)
        pending.add_all(records, rollouts)
        return pending.result(log_metric)

    def routes(self, records: Sequence[Record]) -> list[Route]:
        return [Route(self.each, range(len(records)))]

    def rows_of(self, scoring: Scoring, log_metric: LogMetric | None) -> list[dict[str, Any]]:
        """A row's `metrics` are the environment's, and numbers from `log_extra`."""
        calls, replies = scoring.finish(), [scoring.replies[place] for place in range(len(scoring.replies))]
        scores: list[Scores] = [dict.fromkeys(reward.name for reward in self.each) for _ in replies]
        measured = [{f"env/{n}": v for n, v in (r.episode.metrics if r.episode else {}).items()} for _, r in replies]
        for call in calls:
            named = partial(self._names.logged_as, reward=call.reward.name, has_environment=scoring.has_environment)
            for place, score in zip(call.places, call.scores, strict=True):
                scores[place][call.reward.name] = score
            for name, value in call.metrics:
                (log_metric or _ignore)(named(name), value)
            for name, values in call.extra:
                for place, value in zip(call.places, values, strict=True):
                    measured[place][named(name)] = value
        return [self._row(*reply, *found) for reply, *found in zip(replies, scores, measured, strict=True)]

    def _row(self, record: Record, rollout: Rollout, *found: Any) -> dict[str, Any]:
        return _row(record, rollout, *found)

    def total(self, scores: Scores) -> float | None:
        """Of the scores that there are."""
        return weighted_sum(self.each, scores, {})

    def totals(self, rows: Sequence[Mapping[str, Any]], group_size: int) -> list[float | None]:
        """To train on, for whole groups of rows from `score_rows`."""
        return training_totals(self.each, rows, group_size)

    def check_scored(self, batch: Sequence[Mapping[str, Any]]) -> None:
        """Of rows from `score_rows`."""
        if all("failure" in row for row in batch):
            raise UserCodeError(f"env: all {len(batch)} episodes failed. The last: {batch[-1]['failure']}")
        if self.each and all(self.total(row["rewards"]) is None for row in batch):
            names = ", ".join(f"reward.{reward.name}" for reward in self.each if reward.factor)
            problems = [text for name, text in batch[-1].get("extra", {}).items() if name.endswith("/problem")]
            advice = f"For the last, {problems[0]}." if problems else "Return numbers."
            raise UserError(f"{names} scored none of {len(batch)} completions: all were None or NaN. {advice}")


class RoutedRewards(Rewards):
    """A mix's rewards. Each is called with its own sources' rows and columns, and with no others."""

    def __init__(self, rewards: Sequence[Reward], routes: Mapping[str, Sequence[str]]) -> None:
        """`routes` has the names of each source's rewards."""
        super().__init__(rewards)
        self._routes = routes

    def of(self, source: str) -> Rewards:
        return Rewards([reward for reward in self.each if reward.name in self._routes[source]], beside=self)

    @property
    def ranges(self) -> Ranges:
        """Each source has a total of its own."""
        return {**super().ranges, "reward": NO_RANGE}

    def routes(self, records: Sequence[Record]) -> list[Route]:
        return [
            Route(self.of(source).each, [n for n, record in enumerate(records) if record[SOURCE] == source], SOURCE)
            for source in self._routes
        ]

    def _row(self, record: Record, rollout: Rollout, *found: Any) -> dict[str, Any]:
        return {"source": record[SOURCE], **super()._row(record, rollout, *found)}

    def totals(self, rows: Sequence[Mapping[str, Any]], group_size: int) -> list[float | None]:
        each = {
            s: iter(self.of(s).totals([row for row in rows if row["source"] == s], group_size)) for s in self._routes
        }
        return [next(each[row["source"]]) for row in rows]

    def row_from(self, source: str, row: Mapping[str, Any]) -> dict[str, Any]:
        """With None for the other sources' rewards."""
        return {"source": source, **row, "rewards": {each.name: row["rewards"].get(each.name) for each in self.each}}


class PendingRows:
    """The rows of a batch that is being sampled or scored.

    With `in_groups`, a reward may compare a group's replies. Then every rank makes the same calls here, and a group
    that is split between ranks is scored by one of them.
    """

    def __init__(self, rewards: Rewards, records: Sequence[Record], groups: Sequence[int], **options: Any) -> None:
        self._rewards, self._options = rewards, options
        compares = options.get("in_groups") and any(reward.function.compares_groups for reward in rewards.each)
        self._is_dealt_out = bool(compares) and PartialState().num_processes > 1
        self._scoring = self._plan([], []) if self._is_dealt_out else self._plan(records, groups)
        self._own: list[tuple[int, int]] = []  # where it is dealt out: the rank and place of its own replies,
        self._taken: list[tuple[int, int]] = []  # and of those that it scores

    def add(self, place: int, record: Record, rollout: Rollout) -> None:
        """A reply that has just ended. For any one thread."""
        if not self._is_dealt_out:
            self._scoring.add(place, record, rollout)

    def add_all(self, records: Sequence[Record], rollouts: Sequence[Rollout]) -> None:
        if self._is_dealt_out:
            records, rollouts = self._deal_out(records, rollouts)
            self._scoring = self._plan(records, [rollout.group for rollout in rollouts])
        self._scoring.add_all(records, rollouts)

    def call_in_line(self) -> None:
        self._scoring.call_in_line()

    def result(self, log_metric: LogMetric | None = None) -> list[dict[str, Any]]:
        rows = self._rewards.rows_of(self._scoring, log_metric)
        if not self._is_dealt_out:
            return rows
        of_all_ranks = dict(gather_object(list(zip(self._taken, rows, strict=True))))
        return [of_all_ranks[place] for place in self._own]

    def abandon(self) -> None:
        self._scoring.abandon()

    def _plan(self, records: Sequence[Record], groups: Sequence[int]) -> Scoring:
        return Scoring(self._rewards.callers, self._rewards.routes(records), groups, **self._options)

    def _deal_out(self, records: Sequence[Record], rollouts: Sequence[Rollout]) -> tuple[list[Record], list[Rollout]]:
        ranks = PartialState()
        self._own = [(ranks.process_index, place) for place in range(len(records))]
        batch = dict(gather_object(list(zip(self._own, zip(records, rollouts, strict=True), strict=True))))
        groups = dict.fromkeys(rollout.group for _, rollout in batch.values())
        taken = set(list(groups)[ranks.process_index :: ranks.num_processes])
        self._taken = [place for place, (_, rollout) in batch.items() if rollout.group in taken]
        return [batch[place][0] for place in self._taken], [batch[place][1] for place in self._taken]


def check_group_size(rewards: Mapping[str, RewardConfig], size: int) -> None:
    for name, reward in rewards.items():
        if size < 2 and reward.target == JUDGE and reward.arguments.get("mode") == "rank":
            raise UserError(
                f"reward.{name}.mode=rank compares the replies to a prompt, and there is only one. Raise "
                f"trainer.num_generations, or set reward.{name}.mode=score."
            )


def _row(record: Mapping[str, Any], rollout: Rollout, scores: Scores, measured: Mapping[str, Any]) -> dict[str, Any]:
    numbers = {name: float(v) for name, v in measured.items() if isinstance(v, Real | np.bool_) and math.isfinite(v)}
    optional = {
        "turns": rollout.episode.messages if rollout.episode and len(rollout.episode.messages) > 1 else None,
        "calls": rollout.episode and _saved_calls(rollout.episode.calls),
        "failure": rollout.episode and rollout.episode.failure,
        "metrics": numbers,
        "counts": {name: v.count for name, v in measured.items() if isinstance(v, Pooled) and v.count > 1},
        "extra": {name: str(v) for name, v in measured.items() if not (v is None or isinstance(v, Real | np.bool_))},
    }
    row = {"prompt": record["prompt"], "completion": rollout.text, "stop": rollout.stop, "rewards": scores}
    return row | {name: value for name, value in optional.items() if value}


def _saved_calls(calls: Sequence[Exchange]) -> list[dict[str, Any]]:
    """Each begins with the first `kept` messages of the call before it and its reply, which are not repeated."""
    saved, before = [], list[Any]()
    for call in calls:
        kept = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(before, call.messages, strict=False))))
        saved.append({"kept": kept, "messages": call.messages[kept:], "reply": call.reply, "stop": call.stop})
        before = [*call.messages, call.reply]
    return saved


def prompt_readers(configs: Mapping[str, RewardConfig], for_lengths: bool) -> list[InputEncoder]:
    """The reward models that may refuse a row, or else all that read the prompt. Loads no weights."""
    settings = {f"reward.{name}": config for name, config in configs.items()}
    models = [
        build(config, setting, device=torch.device("meta"))
        for setting, config in settings.items()
        if import_object(config.target, f"{setting}._target_") is RewardModel
    ]
    idle = ("reply",) if for_lengths else ("reply", "text", "pair", "transcript")
    return [model.encoder for model in models if model.encoder.form not in idle]


def _ignore(*_: Any, **__: Any) -> None:
    pass


class MetricNames:
    """Who may log under which name. A free one goes to the first reward that uses it.

    A value whose name is taken is logged under its reward's, so that none is lost or mixed.
    """

    def __init__(self, rewards: Sequence[str], checkers: Sequence[str]) -> None:
        self._rewards = rewards
        self._prefixes = {f"rewards/{name}/": name for name in rewards} | {f"{name}/": name for name in checkers}
        self._owners: dict[str, str] = {}
        self._renamed: set[str] = set()

    def logged_as(self, name: str, reward: str, has_environment: bool) -> str:
        if self._may_use(name, reward) and not (has_environment and name.startswith("env/")):
            return name
        renamed = f"rewards/{reward}/own/{name}"
        if renamed not in self._renamed:
            self._renamed.add(renamed)
            logging.getLogger(__name__).warning("The name %s is taken, so reward.%s's is %s.", name, reward, renamed)
        return renamed

    def _may_use(self, name: str, reward: str) -> bool:
        if is_trainer_metric(name, self._rewards):
            return False
        owner = next((owner for prefix, owner in self._prefixes.items() if name.startswith(prefix)), reward)
        return self._owners.setdefault(name, owner) == reward
