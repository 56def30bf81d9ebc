"""All of a run's rewards: called on a batch, logged under names that don't clash, and summed by weight."""

import asyncio
import copy
import logging
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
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
from exp.data.records import Text, reply_to
from exp.errors import UserCodeError, UserError
from exp.models.sharding import unsharded
from exp.progress import made_progress
from exp.rewards.missing import training_totals, weighted_sum
from exp.rewards.model import RewardModel
from exp.rewards.model_inputs import InputEncoder
from exp.rewards.protocol import Pooled, with_prefill_moved
from exp.rewards.ranges import NO_RANGE, SHARE, Ranges, range_of_sum
from exp.rewards.reward import Reward, why_not_a_column
from exp.rollout.record import Exchange, Rollout
from exp.user_code.isolation import own_random_numbers

Scores = dict[str, float | None]  # reward name -> value; None where it declined to score
_TRAINER_METRICS = re.compile(
    r"step|epoch|loss|grad_norm|learning_rate|num_tokens|num_input_tokens_seen|tokens_per_second|step_time"
    r"|train_(runtime|tokens_per_second)|reward(_std|_low|_high)?|frac_reward_zero_std|entropy(_coef)?"
    r"|kl(_coef|_per_reply)?|approx_kl|(policy|value|aux)_loss|(value|return)_mean|explained_variance"
    r"|teacher/divergence|optimizer_steps|untrained_ratio|cispo_clip_ratio|time/(step|sampling|reward)"
    r"|completions/(clipped_ratio|(mean|min|max)(_terminated)?_length)|(eval|sources|clip_ratio|sampling|vespo)/.*"
)


class Rewards:
    def __init__(self, rewards: Sequence[Reward], beside: "Rewards | None" = None) -> None:
        """`beside` holds other rewards of the same run."""
        self.each = list(rewards)
        # One loop for the whole run, since async clients bind to theirs.
        self._loop: asyncio.AbstractEventLoop = beside._loop if beside else asyncio.new_event_loop()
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

    def score(
        self, records: Sequence[Mapping[str, Any]], rollouts: Sequence[Rollout], in_groups: bool = False, **hooks: Any
    ) -> list[Scores]:
        """`hooks` are TRL's `trainer_state`, `log_metric` and `log_extra`, which do nothing unless given.

        `in_groups` says that each group is here whole, and that its replies are to be compared only with each other.
        """
        if not records:
            return []
        prompts, completions, rendered = map(list, zip(*map(_exchange, records, rollouts), strict=True))
        arguments = {
            **{column: [record[column] for record in records] for column in records[0] if column != "prompt"},
            "prompts": prompts,
            "completions": completions,
            "completion_ids": [list(rollout.completion_ids) for rollout in rollouts],
            "rendered_prompts": rendered,
            "episodes": [rollout.episode for rollout in rollouts],
            **{"trainer_state": None, "log_metric": _ignore, "log_extra": _ignore, **hooks},
        }
        with unsharded():  # a function may load its model on the first call
            columns = {
                reward.name: self._call(
                    reward, arguments | reward.function.own_arguments(rollouts, in_groups), rollouts
                )
                for reward in self.each
            }
        return [{name: values[row] for name, values in columns.items()} for row in range(len(records))]

    def _call(self, reward: Reward, arguments: Mapping[str, Any], rollouts: Sequence[Rollout]) -> list[float | None]:
        has_environment = any(arguments["episodes"])

        def named(name: str) -> str:
            return self._names.logged_as(str(name), reward.name, has_environment)

        def log_metric(name: str, value: float) -> None:
            arguments["log_metric"](named(name), value)

        def log_extra(name: str, values: Sequence[Any]) -> None:
            if problem := why_not_a_column(values):
                raise UserError(f"reward.{reward.name} gave log_extra {problem}. Give one value for each completion.")
            arguments["log_extra"](named(name), values)

        # Python's and NumPy's generators run on from call to call for one part: the environment, or else this reward.
        first_of_the_users = next((each for each in self.each if not each.function.is_built_in), None)
        keeps_generators = not has_environment and reward is first_of_the_users
        tokens = hash(tuple((*rollout.prompt_ids, *rollout.completion_ids) for rollout in rollouts))
        seed_key = reward.name, getattr(arguments["trainer_state"], "global_step", 0), tokens
        with own_random_numbers(seed_key, only_torch=keeps_generators):
            return reward.call({**arguments, "log_metric": log_metric, "log_extra": log_extra}, self._loop)

    def score_rows(
        self, records: Sequence[Mapping[str, Any]], rollouts: Sequence[Rollout], **hooks: Any
    ) -> list[dict[str, Any]]:
        """A row for each rollout, to be saved. Its `metrics` are the environment's, and numbers from `log_extra`."""
        measured: list[dict[str, Any]] = [
            {f"env/{name}": value for name, value in (r.episode.metrics if r.episode else {}).items()} for r in rollouts
        ]

        def log_extra(name: str, values: Sequence[Any]) -> None:
            for row, value in zip(measured, values, strict=True):
                row[name] = value

        scores = self.score(records, rollouts, **hooks, log_extra=log_extra)
        return list(map(_row, records, rollouts, scores, measured))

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

    def score_rows(
        self, records: Sequence[Mapping[str, Any]], rollouts: Sequence[Rollout], **hooks: Any
    ) -> list[dict[str, Any]]:
        rows: dict[int, dict[str, Any]] = {}
        for source in self._routes:
            places = [place for place, record in enumerate(records) if record[SOURCE] == source]
            own = [{column: value for column, value in records[place].items() if column != SOURCE} for place in places]
            judged = self.of(source).score_rows(own, [rollouts[place] for place in places], **hooks)
            rows |= {place: self.row_from(source, row) for place, row in zip(places, judged, strict=True)}
        return [rows[place] for place in range(len(records))]

    def totals(self, rows: Sequence[Mapping[str, Any]], group_size: int) -> list[float | None]:
        each = {
            s: iter(self.of(s).totals([row for row in rows if row["source"] == s], group_size)) for s in self._routes
        }
        return [next(each[row["source"]]) for row in rows]

    def row_from(self, source: str, row: Mapping[str, Any]) -> dict[str, Any]:
        """With None for the other sources' rewards."""
        return {"source": source, **row, "rewards": {each.name: row["rewards"].get(each.name) for each in self.each}}


def score_whole_groups(
    rewards: Rewards, records: Sequence[Mapping[str, Any]], rollouts: Sequence[Rollout], **hooks: Any
) -> list[dict[str, Any]]:
    """`Rewards.score_rows`, called on every rank. A group that is split between ranks is scored by one of them."""
    ranks = PartialState()
    if ranks.num_processes == 1 or not any(reward.function.compares_groups for reward in rewards.each):
        return rewards.score_rows(records, rollouts, in_groups=True, **hooks)
    own = {(ranks.process_index, row): pair for row, pair in enumerate(zip(records, rollouts, strict=True))}
    batch = dict(gather_object(list(own.items())))
    groups = dict.fromkeys(rollout.group for _, rollout in batch.values())
    taken = set(list(groups)[ranks.process_index :: ranks.num_processes])
    places = [place for place, (_, rollout) in batch.items() if rollout.group in taken]
    rows = rewards.score_rows([batch[p][0] for p in places], [batch[p][1] for p in places], in_groups=True, **hooks)
    judged = dict(gather_object(list(zip(places, rows, strict=True))))
    return [judged[place] for place in own]


def check_group_size(rewards: Mapping[str, RewardConfig], size: int) -> None:
    for name, reward in rewards.items():
        if size < 2 and reward.target == JUDGE and reward.arguments.get("mode") == "rank":
            raise UserError(
                f"reward.{name}.mode=rank compares the replies to a prompt, and there is only one. Raise "
                f"trainer.num_generations, or set reward.{name}.mode=score."
            )


def _exchange(record: Mapping[str, Any], rollout: Rollout) -> tuple[Text, Text, str]:
    """The prompt, the completion and the rendered prompt, as rewards get them."""
    prompt = record["prompt"]
    turns = rollout.episode.messages if rollout.episode and not isinstance(prompt, str) else None
    return with_prefill_moved(prompt, turns or reply_to(prompt, rollout.text), rollout.prompt_text)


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


def is_trainer_metric(name: str, rewards: Collection[str]) -> bool:
    of_a_reward = (f"rewards/{reward}{end}" for reward in rewards for end in ("", "/mean", "/std"))
    return bool(_TRAINER_METRICS.fullmatch(name)) or name in of_a_reward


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
