"""A run's rewards: called the way TRL calls them, checked, and summed by weight."""

import asyncio
import copy
import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import torch

from exp.config.components import build, import_object
from exp.config.schema import Normalization, RewardConfig
from exp.data.columns import column_of
from exp.data.records import Text, as_messages, reply_to
from exp.errors import UserCodeError, UserError
from exp.event_loop import run_to_end
from exp.models.sharding import unsharded
from exp.rewards.function import factory_advice
from exp.rewards.inputs import InputEncoder
from exp.rewards.model import RewardModel
from exp.rewards.prefill import with_prefill_moved
from exp.rollout.record import Rollout

Scores = dict[str, float | None]  # reward name -> value; None where it declined to score

_ALWAYS_PASSED = (
    *("prompts", "completions", "completion_ids", "rendered_prompts", "episodes"),
    *("trainer_state", "log_metric", "log_extra"),
)


@dataclass(frozen=True)
class _NotLoaded:
    description: str

    def __call__(self, **_: Any) -> None:
        raise RuntimeError(f"{self.description} was not loaded")


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    function: Callable[..., Any]
    is_stand_in: bool = False  # for a reward that needs a device, in a rehearsal that has none
    scale: Normalization | None = None
    share: float = 1.0  # by the preference

    @property
    def factor(self) -> float:
        return self.weight * self.share

    @classmethod
    def load(cls, name: str, config: RewardConfig, device: torch.device) -> "Reward":
        setting = f"reward.{name}"
        target = import_object(config.target, f"{setting}._target_")
        stands_in = device.type == "meta" and "device" in inspect.signature(target).parameters
        if stands_in and target is not RewardModel:  # the only one known to do without its weights
            return cls(name, config.weight, _NotLoaded(config.target), stands_in)
        function = build(config, setting, device=device)
        scale = config.normalize if isinstance(config.normalize, Normalization) else None
        return cls(name, config.weight, function, stands_in, scale)

    def describe(self) -> str:
        weight = {1.0: "", 0.0: " (logged, not trained on)"}.get(self.factor, f" (weight {self.factor:g})")
        scale = f", less {self.scale.mean:g} and divided by {self.scale.std:g}" if self.scale else ""
        return f"{self.name}{weight}: {getattr(self.function, 'description', type(self.function).__name__)}{scale}"

    @property
    def _is_custom(self) -> bool:
        """Whether it is from `from_function`, and so has that one's settings."""
        return hasattr(self.function, "takes_messages")

    def check_columns(self, columns: Iterable[str]) -> None:
        columns = list(columns)
        parameters = inspect.signature(self.function).parameters
        required = [p.name for p in parameters.values() if p.default is p.empty and p.kind not in _VARIADIC]
        for name in (*required, *getattr(self.function, "columns", ())):
            if not column_of(name, (*_ALWAYS_PASSED, *columns)):
                raise UserError(
                    f"reward.{self.name} takes {name!r}, which is not a column of the dataset "
                    f"({', '.join(columns)}). {self._column_advice(parameters)}"
                )

    def _column_advice(self, parameters: Iterable[str]) -> str:
        if setting := getattr(self.function, "column_setting", None):
            return f"Set {setting}."
        advice = "A reward is called as f(prompts, completions, **columns)."
        if self._is_custom and set(parameters).isdisjoint(_ALWAYS_PASSED):
            return f"{advice} Does this function make one? {factory_advice(f'reward.{self.name}')}"
        return advice

    def call(self, arguments: Mapping[str, Any], loop: asyncio.AbstractEventLoop) -> list[float | None]:
        if getattr(self.function, "takes_messages", False):
            arguments = _as_conversations(arguments)
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        try:
            values = self.function(**{k: v for k, v in arguments.items() if takes_all or k in parameters})
            if inspect.isawaitable(values):
                values = run_to_end(values, loop)
        except (UserError, UserCodeError):
            raise
        except Exception as error:
            raise self._failure(error, arguments["completions"][0]) from error
        numbers, scale = self._numbers(values, len(arguments["prompts"])), self.scale or Normalization()
        return [None if number is None else (number - scale.mean) / scale.std for number in numbers]

    def _failure(self, error: Exception, completion: Text) -> UserCodeError:
        text = f"reward.{self.name} raised {type(error).__name__}: {error}"
        if self._is_custom and isinstance(completion, str) and _TEXT_READ_AS_MESSAGES.match(str(error)):
            text += (
                "\nThe dataset's prompts are text, and so are the completions. If the function reads chat messages, "
                f"as TRL's do, set reward.{self.name}.messages=true."
            )
        return UserCodeError(text)

    def _numbers(self, values: Any, expected: int) -> list[float | None]:
        if self._is_custom and callable(values):
            raise UserError(f"reward.{self.name} returned a function. {factory_advice(f'reward.{self.name}')}")
        rule = "It must return a list with one number, or None, for each completion."
        try:
            numbers = [math.nan if value is None else float(value + 0) for value in values]  # + 0 refuses text
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"reward.{self.name} returned {values!r:.80}. {rule}") from None
        if len(numbers) != expected:
            raise UserError(f"reward.{self.name} returned {len(numbers)} values for {expected} completions. {rule}")
        if any(map(math.isinf, numbers)):
            raise UserError(f"reward.{self.name} returned infinity. Return a finite number, or None to skip a sample.")
        return [None if math.isnan(number) else number for number in numbers]


_VARIADIC = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
_TEXT_READ_AS_MESSAGES = re.compile(r"string ind(ices|ex) |'str' object has no attribute 'get'")


class Rewards:
    def __init__(self, rewards: Sequence[Reward]) -> None:
        self.each = list(rewards)
        self._loop = asyncio.new_event_loop()  # one for the whole run, since async clients bind to theirs

    @classmethod
    def load(cls, configs: Mapping[str, RewardConfig], columns: Sequence[str], device: torch.device) -> "Rewards":
        with unsharded():
            rewards = [Reward.load(name, config, device) for name, config in configs.items()]
            for reward in rewards:
                reward.check_columns(columns)
            for model in (reward.function for reward in rewards if isinstance(reward.function, RewardModel)):
                _ = model.model  # loads it, now that the cheap checks have passed
        return cls(rewards)

    def normalize(self, name: str, scale: Normalization) -> None:
        self.each = [replace(reward, scale=scale) if reward.name == name else reward for reward in self.each]

    def preferring(self, preference: Mapping[str, float]) -> "Rewards":
        preferred = copy.copy(self)
        preferred.each = [replace(reward, share=preference.get(reward.name, 1.0)) for reward in self.each]
        return preferred

    def score(self, records: Sequence[Mapping[str, Any]], rollouts: Sequence[Rollout], **hooks: Any) -> list[Scores]:
        """`hooks` are TRL's `trainer_state`, `log_metric` and `log_extra`, which do nothing unless given."""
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
            columns = {reward.name: reward.call(arguments, self._loop) for reward in self.each}
        return [{name: values[row] for name, values in columns.items()} for row in range(len(records))]

    def judge(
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
        """The weighted sum, or None if no reward that counts gave a score."""
        terms = [r.factor * value for r in self.each if r.factor and (value := scores[r.name]) is not None]
        return sum(terms) if terms else None

    def check_scored(self, batch: Sequence[Mapping[str, Any]]) -> None:
        """Of rows from `judge`."""
        if all("failure" in row for row in batch):
            raise UserCodeError(f"env: all {len(batch)} episodes failed. The last: {batch[-1]['failure']}")
        if all(self.total(row["rewards"]) is None for row in batch):
            names = ", ".join(f"reward.{reward.name}" for reward in self.each if reward.factor)
            raise UserError(f"{names} scored none of {len(batch)} completions: all were None or NaN. Return numbers.")


def _exchange(record: Mapping[str, Any], rollout: Rollout) -> tuple[Text, Text, str]:
    """The prompt, the completion and the rendered prompt, as rewards get them."""
    prompt = record["prompt"]
    turns = rollout.episode.messages if rollout.episode and not isinstance(prompt, str) else None
    return with_prefill_moved(prompt, turns or reply_to(prompt, rollout.text), rollout.prompt_text)


def _as_conversations(arguments: Mapping[str, Any]) -> dict[str, Any]:
    prompts = [as_messages(prompt) for prompt in arguments["prompts"]]
    completions = [as_messages(completion, "assistant") for completion in arguments["completions"]]
    return {**arguments, "prompts": prompts, "completions": completions}


def _row(record: Mapping[str, Any], rollout: Rollout, scores: Scores, measured: Mapping[str, Any]) -> dict[str, Any]:
    numbers = {name: float(v) for name, v in measured.items() if isinstance(v, Real | np.bool_) and math.isfinite(v)}
    optional = {
        "turns": rollout.episode.messages if rollout.episode and len(rollout.episode.messages) > 1 else None,
        "failure": rollout.episode and rollout.episode.failure,
        "metrics": numbers,
        "extra": {name: str(v) for name, v in measured.items() if not (v is None or isinstance(v, Real | np.bool_))},
    }
    row = {"prompt": record["prompt"], "completion": rollout.text, "stop": rollout.stop, "rewards": scores}
    return row | {name: value for name, value in optional.items() if value}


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
