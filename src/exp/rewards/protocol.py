"""What a run may ask of any reward, the wrapper that makes a plain callable answer it, and what rewards share."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exp.config.rules import Rules
from exp.config.schema import DatasetConfig
from exp.data.records import Text, as_messages, as_plain, is_prefilled
from exp.data.rows import Record
from exp.rollout.record import Rollout

if TYPE_CHECKING:
    from exp.models.source import ModelSource


class RewardFunction:
    """A callable with TRL's signature. Calls may overlap, so it keeps nothing of one call on itself."""

    __call__: Callable[..., Any]

    description = ""  # for the plan
    range: tuple[float, float] | None = None  # of its scores
    shapes = False  # whether it looks only at a reply's form, and leaves the task to other rewards
    shares: Sequence[str] = ()  # patterns for those of its `log_extra` metrics that lie between 0 and 1
    columns: Sequence[str] = ()  # which it reads, beside those that it names as parameters
    column_setting = ""  # which names them
    takes_messages = False  # even where the prompts are text
    compares_groups = False  # and so needs each of them whole
    checks_answers = False  # and logs NAME/exact, which a curriculum follows
    is_paid_by_environment = False
    is_custom = False  # whether it has the settings of reward=custom
    writes_text = False  # which takes its model far longer than to classify
    concurrency: int | None = None  # so many calls may run at once, on any threads, each with one share of `split`

    source: "ModelSource | None" = None  # of the model that it holds. Only with one does it have the next two.
    model: Any  # which loads when it is first used
    tokenizer: Any
    label: int | None = None  # the output that is the score, if that model is a classifier

    @property
    def inner(self) -> Any:
        """The object that does the work, and that may have a `state_dict`."""
        return self

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self).parameters

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("exp.")

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.inner, type(self.inner).__call__)))

    @property
    def checks_rows(self) -> bool:
        return type(self).check_row is not RewardFunction.check_row

    def check_row(self, record: Record) -> str | None:
        """Before training, refuses a row that it can't score, or returns a warning about it."""
        return None

    def split(self, groups: Sequence[int]) -> list[Sequence[int]]:
        """The places of the replies that share a call, given each reply's group. Only with a `concurrency`."""
        places = defaultdict(list)
        for place, group in enumerate(groups):
            places[group].append(place)
        return list(places.values())

    def check_batch(self) -> None:
        """After all calls for a batch. It may refuse to go on."""

    def follow(self, rules: Rules) -> None:
        """Those of the release that began the run."""

    def for_dataset(self, dataset: DatasetConfig) -> "RewardFunction":
        """Itself, or a copy that scores this dataset in another way. Other datasets of the run may share it."""
        return self

    def keep_answers_in(self, folder: Path, name: str, rank: int) -> None:
        """Those that a resumed run should not pay for again."""

    def own_arguments(self, rollouts: Sequence[Rollout], in_groups: bool) -> dict[str, Any]:
        """What it needs of a batch beyond what every reward gets."""
        return {}

    def reads(self, record: Record, completion: Text, rendered_prompt: str) -> str | None:
        """The text that its model would be given."""
        return None


class CallableReward(RewardFunction):
    """Any other callable. It may have the attributes `columns`, `description` and `form_only`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        columns = getattr(self.inner, "columns", ())
        self.columns = list(columns) if isinstance(columns, list | tuple | set) else ()
        self.description = getattr(self.inner, "description", type(function).__name__)
        self.shapes = bool(getattr(self.inner, "form_only", False))

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._function(*arguments, **named)

    @property
    def inner(self) -> Any:
        return getattr(self._function, "func", self._function)  # of a partial

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self._function).parameters

    @property
    def is_built_in(self) -> bool:
        return str(getattr(self._function, "__module__", "")).startswith("trl.")


def as_reward_function(function: Callable[..., Any]) -> RewardFunction:
    return function if isinstance(function, RewardFunction) else CallableReward(function)


class Pooled(float):
    """A share of one reply's items, for `log_extra`. Over several replies, each item counts once, not each reply."""

    count: int

    @classmethod
    def of(cls, outcomes: Sequence[bool]) -> "Pooled | None":
        if not outcomes:
            return None
        share = cls(sum(outcomes) / len(outcomes))
        share.count = len(outcomes)
        return share


def with_prefill_moved(prompt: Text, completion: Text, rendered_prompt: str) -> tuple[Text, Text, str]:
    """If the prompt's last message is the start of the reply (a prefill), moves it from the prompt to the reply."""
    if isinstance(prompt, str) or len(prompt) < 2 or not is_prefilled(prompt):
        return prompt, completion, rendered_prompt
    *earlier, prefill = prompt
    start = prefill.get("content") or ""
    # Some templates trim a message, and the model then writes the space itself.
    start = next((text for text in (start, start.rstrip(), start.strip()) if rendered_prompt.endswith(text)), start)
    first, *later = as_messages(completion, "assistant")
    whole = {**prefill, **first, "content": start + first["content"]}
    return earlier, [whole, *later], rendered_prompt.removesuffix(start)


def last_question(prompt: Text) -> str:
    """The user's last message, or the whole prompt if it has none."""
    return as_plain([message for message in as_messages(prompt) if message["role"] == "user"][-1:] or prompt)


def rows_of(arguments: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """A reward is called with columns. This gives one record for each completion."""
    columns = {name: values for name, values in arguments.items() if isinstance(values, list)}
    return [{name: values[row] for name, values in columns.items()} for row in range(count)]
