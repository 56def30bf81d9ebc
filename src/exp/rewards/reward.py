"""One of a run's rewards: loaded, called the way TRL calls it, and checked for what it returns."""

import copy
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from exp.config.components import build, import_object
from exp.config.measures import Bound, bound_of, unclaimed_settings
from exp.config.schema import DECLARING_KEYS, Normalization, RewardConfig
from exp.data.parsing.cells import column_of
from exp.data.records import Text, as_messages
from exp.errors import UserCodeError, UserError
from exp.progress import made_progress
from exp.rewards.function import factory_advice
from exp.rewards.protocol import RewardFunction, as_reward_function
from exp.rewards.ranges import NO_RANGE, Range
from exp.user_code.calls import Timeout, call, copied
from exp.user_code.isolation import OwnSettings, loading
from exp.user_code.timeouts import TimedOut
from exp.user_code.turns import Isolation, TurnTakingLoop

_ALWAYS_PASSED = (
    *("prompts", "completions", "completion_ids", "rendered_prompts", "episodes"),
    *("trainer_state", "log_metric", "log_extra"),
)
# What another library's reward can't say of itself, by its `_target_`.
_DECLARED_FOR = {"trl.rewards.get_soft_overlong_punishment": {"range": (-1, 0), "shapes": True}}
_VARIADIC = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
_TEXT_READ_AS_MESSAGES = re.compile(r"string ind(ices|ex) |'str' object has no attribute 'get'")
_LARGEST_SCORE = 1e17  # a batch's squares must add up in float32, or all its advantages would be 0
_RULE = "It must return a list with one number, or None, for each completion."


class _NotLoaded(RewardFunction):
    def __init__(self, description: str) -> None:
        self.description = description

    def __call__(self, **_: Any) -> None:
        raise RuntimeError(f"{self.description} was not loaded")


@dataclass(frozen=True)
class Reward:
    """A reward function with its settings in this run."""

    name: str
    weight: float
    function: RewardFunction  # any other callable is wrapped into one
    is_stand_in: bool = False  # for a reward that needs a device, in a rehearsal that has none
    scale: Normalization | None = None
    share: float = 1.0  # by the preference
    timeout: float | None = None  # seconds for one call
    settings: OwnSettings = field(default_factory=OwnSettings, compare=False, repr=False)
    bound: Bound | None = None
    is_optional: bool = False  # whether a reply is scored without it, as under an earlier release

    def __post_init__(self) -> None:
        object.__setattr__(self, "function", as_reward_function(self.function))

    @property
    def factor(self) -> float:
        return self.weight * self.share

    @property
    def range(self) -> Range:
        """After normalization."""
        if not self.function.range:
            return NO_RANGE
        scale = self.scale or Normalization()
        return Range(*self.function.range).mapped(1 / scale.std, -scale.mean / scale.std)

    @classmethod
    def load(
        cls, name: str, config: RewardConfig, device: torch.device, timeout: float | None = None, has_bf16: bool = False
    ) -> "Reward":
        setting, settings = f"reward.{name}", OwnSettings()
        with loading(setting, settings):
            target = import_object(config.target, f"{setting}._target_")
        lacks_device = device.type == "meta" and "device" in inspect.signature(target).parameters
        if lacks_device and not config.target.startswith("exp."):  # only ours are known to do without their weights
            return cls(name, config.weight, _NotLoaded(config.target), True, bound=bound_of(config))
        with loading(setting, settings):
            function = as_reward_function(build(config, setting, device=device, has_bf16=has_bf16))
        declared = _DECLARED_FOR.get(config.target, {}) | unclaimed_settings(config, DECLARING_KEYS)
        if "concurrency" in declared and function.is_built_in:
            raise UserError(f"{setting}.concurrency is for functions of your own. Remove it.")
        for attribute, value in declared.items():
            setattr(function, attribute, value)
        scale = config.normalize if isinstance(config.normalize, Normalization) else None
        stands_in = lacks_device and bool(function.source)
        return cls(
            name, config.weight, function, stands_in, scale, timeout=timeout, settings=settings, bound=bound_of(config)
        )

    def describe(self) -> str:
        weight = {1.0: "", 0.0: " (logged, not trained on)"}.get(self.factor, f" (weight {self.factor:g})")
        weight = f" (its mean is held {self.bound.describe()})" if self.bound else weight
        scale = f", less {self.scale.mean:g} and divided by {self.scale.std:g}" if self.scale else ""
        return f"{self.name}{weight}: {self.function.description or type(self.function).__name__}{scale}"

    def named_columns(self, columns: Iterable[str]) -> list[str]:
        """As parameters or otherwise. Each is spelt as it is among the dataset's `columns`."""
        headers = {_as_parameter(column): column for column in columns}
        named = [headers.get(p.name, p.name) for p in self.function.parameters.values() if p.kind not in _VARIADIC]
        return [name for name in (*self.function.columns, *named) if name not in _ALWAYS_PASSED]

    def check_columns(self, columns: Iterable[str]) -> None:
        columns, parameters = list(columns), self.function.parameters
        required = [p.name for p in parameters.values() if p.default is p.empty and p.kind not in _VARIADIC]
        for name in (*required, *self.function.columns):
            if not column_of(name, (*_ALWAYS_PASSED, *columns, *map(_as_parameter, columns))):
                raise UserError(
                    f"reward.{self.name} takes {name!r}, which is not a column of the dataset "
                    f"({', '.join(columns)}). {self._column_advice(parameters)}"
                )

    def _column_advice(self, parameters: Iterable[str]) -> str:
        if setting := self.function.column_setting:
            return f"Set {setting}."
        advice = "A reward is called as f(prompts, completions, **columns)."
        if self.function.is_custom and set(parameters).isdisjoint(_ALWAYS_PASSED):
            return f"{advice} Does this function make one? {factory_advice(f'reward.{self.name}')}"
        return advice

    def begin(
        self, arguments: Mapping[str, Any], loop: TurnTakingLoop, isolation: Isolation | None = None
    ) -> Callable[[], list[float | None]]:
        """Returns what gives the scores. An `async` function runs from now on, inside `isolation`; any other, then."""
        if self.function.takes_messages:
            arguments = _as_conversations(arguments)
        parameters = self.function.parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        spelt = {_as_parameter(name): value for name, value in arguments.items() if _as_parameter(name) in parameters}
        given = spelt | {name: value for name, value in arguments.items() if takes_all or name in parameters}
        own = {name: _own_copy(name, value) for name, value in given.items()}
        setting, count = f"reward.{self.name}", len(arguments["prompts"])
        timeout = Timeout("timeout.reward", self.timeout)

        def plain() -> Any:
            if inspect.isawaitable(values := self.function(**own)):
                return loop.start(setting, _awaited(lambda: values, count), Timeout(timeout.setting))()
            return _listed(values, count)

        if self.function.is_async:
            result = loop.start(setting, _awaited(partial(self.function, **own), count), timeout, isolation)
        else:
            result = partial(call, setting, plain, timeout)
        return partial(self._scores, result, arguments["completions"])

    def _scores(self, result: Callable[[], Any], completions: Sequence[Text]) -> list[float | None]:
        setting = f"reward.{self.name}"
        try:
            values = result()
        except TimedOut as error:
            raise TimedOut(f"{error}\nIf it is only slow, raise timeout.reward.") from None
        except (UserError, UserCodeError):
            raise
        except Exception as error:
            raise self._failure(error, completions[0]) from error
        made_progress()
        if self.function.is_custom and callable(values):
            raise UserError(f"{setting} returned a function. {factory_advice(setting)}")
        return [None if n is None else self._scaled(n) for n in _numbers_in(values, len(completions), setting)]

    def _scaled(self, number: float) -> float:
        if (ends := self.function.range) and not Range(*ends).holds(number):
            raise UserError(
                f"reward.{self.name} returned {number:g}, outside its range of {ends[0]:g} to {ends[1]:g}. Correct the "
                f"reward, or widen the range with 'reward.{self.name}.range=[LOW,HIGH]'."
            )
        scaled = (number - self.scale.mean) / self.scale.std if self.scale else number
        if abs(scaled) * max(1, abs(self.factor)) > _LARGEST_SCORE:
            raise UserError(
                f"reward.{self.name} returned {number:g}, which is too large for float32 to compare with others. Keep "
                f"scores within {_LARGEST_SCORE:g} of 0 after normalize and weight, or return None to skip a sample."
            )
        return scaled

    def _failure(self, error: Exception, completion: Text) -> UserCodeError:
        text = f"reward.{self.name} raised {type(error).__name__}: {error}"
        if self.function.is_custom and isinstance(completion, str) and _TEXT_READ_AS_MESSAGES.match(str(error)):
            text += (
                "\nThe dataset's prompts are text, and so are the completions. If the function reads chat messages, "
                f"as TRL's do, set reward.{self.name}.messages=true."
            )
        return UserCodeError(text)


def _as_parameter(column: str) -> str:
    """A spreadsheet's "price (usd)" is `price_usd`."""
    return "_".join(re.findall(r"\w+", column))


def _own_copy(name: str, value: Any) -> Any:
    """So that what a reward changes reaches neither the next reward, the saved samples nor the trainer."""
    if name in ("log_metric", "log_extra"):
        return value
    if name == "trainer_state" and (history := getattr(value, "log_history", None)):
        state = copy.copy(value)
        state.log_history = []  # it grows with the run, and its rows are flat
        state = copy.deepcopy(state)
        state.log_history = list(map(dict, history))
        return state
    return copied(value)


def _listed(values: Any, count: int) -> Any:
    """A generator does its work only now. One more than are wanted shows that it has too many."""
    return list(itertools.islice(values, count + 1)) if isinstance(values, Iterator) else values


async def _awaited(begin: Callable[[], Any], count: int) -> Any:
    return _listed(await begin(), count)


def _as_conversations(arguments: Mapping[str, Any]) -> dict[str, Any]:
    prompts = [as_messages(prompt) for prompt in arguments["prompts"]]
    completions = [as_messages(completion, "assistant") for completion in arguments["completions"]]
    return {**arguments, "prompts": prompts, "completions": completions}


def why_not_a_column(values: Any) -> str | None:
    """These can be iterated, but not for one value for each completion, in order."""
    if isinstance(values, Mapping | Set | str | bytes | bytearray | memoryview) or hasattr(values, "columns"):
        return f"a {type(values).__name__}, {values!r:.60}"
    labels = list(values.index) if hasattr(values, "iloc") else []
    if labels != (places := list(range(len(labels)))) and set(labels) == set(places):
        return f"a Series with its index out of order, {labels!r:.40} (use .sort_index() or .tolist())"
    return None


def _numbers_in(values: Any, expected: int, setting: str) -> list[float | None]:
    """Refuses a result that would be read as something that the reward didn't mean."""
    if problem := why_not_a_column(values):
        raise UserError(f"{setting} returned {problem}. {_RULE}")
    try:
        numbers = [_number(value) for value in values]
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise UserError(f"{setting} returned {values!r:.80}. {_RULE}") from None
    if len(numbers) != expected:
        raise UserError(f"{setting} returned {len(numbers)} values for {expected} completions. {_RULE}")
    if any(map(math.isinf, numbers)):
        raise UserError(f"{setting} returned infinity. Return a finite number, or None to skip a sample.")
    return [None if math.isnan(number) else number for number in numbers]


def _number(value: Any) -> float:
    if value is None:
        return math.nan
    if isinstance(getattr(value, "dtype", None), np.dtype) and np.iscomplexobj(value):
        raise TypeError  # NumPy would drop the imaginary part
    return float(value + 0)  # + 0 refuses text
