"""`reward=custom`: the user's own function, by its import path or as given to `exp.train`."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import AfterValidator

from exp.config.components import import_object
from exp.config.schema import RewardConfig
from exp.errors import UserError
from exp.rewards.protocol import RewardFunction, as_reward_function

_GIVEN: dict[str, Callable[..., Any]] = {}  # a config can hold only their names


def _importable(path: str) -> str:
    try:
        found = import_object(path, "function")
    except UserError as error:
        raise ValueError(str(error).removeprefix(f"function={path}").lstrip(": ").rstrip(".")) from None
    if not callable(found):
        raise ValueError("that is not a function; write module.function")
    return path


def from_function(
    function: Annotated[str, AfterValidator(_importable)],
    kwargs: dict[str, Any] | None = None,
    messages: bool = False,
    factory: bool = False,
    *,
    setting: str = "reward.custom",
) -> RewardFunction:
    """The function gets only the arguments that it names, unless it takes `**kwargs`. It may be `async`.

    - `prompts` and `completions`: strings if the dataset's prompts are strings, and otherwise lists of messages. If a
      prompt ends in the start of the assistant's reply, that start is part of the completion.
    - Any column of the dataset, with one value for each completion.
    - `completion_ids`, with the end token, and `rendered_prompts`, the prompts as the policy read them.
    - `episodes`: with an environment, each one's `reward`, `messages`, `metrics` and `failure`.
    - `trainer_state` and `log_metric(name, value)`, as in TRL.
    - `log_extra(name, values)`, which saves a value with each sample. Numbers are also logged and evaluated.

    It returns one number for each completion, in order, as a list, array or tensor. `None` leaves a reply unscored, and
    training learns nothing from it. `None` for all replies to a prompt means that the reward doesn't apply there, and
    the other rewards decide. An exception, an infinite score or one beyond 1e17 stops the run, which can be resumed.

    Args:
        function: The import path of a function or a class, such as `my_module.fn`. The module may be in the working
            directory or on `PYTHONPATH`.
        kwargs: Further keyword arguments for every call. A class gets them in its constructor.
        messages: Pass prompts and completions as chat messages even where the dataset's prompts are text. TRL's reward
            functions need that.
        factory: Call the function once with `kwargs`, and use the reward function that it returns.
    """
    return _as_reward(import_object(function, "function"), function, kwargs or {}, messages, factory, setting)


@contextmanager
def registering(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Meanwhile, `from_python` finds these by name."""
    _GIVEN.update(functions)
    try:
        yield
    finally:
        _GIVEN.clear()


def given_function(reward: RewardConfig) -> Callable[..., Any] | None:
    return _GIVEN.get(reward.arguments["name"]) if reward.target == f"{__name__}.from_python" else None


def _given(name: str) -> str:
    if name not in _GIVEN:
        raise UserError(
            f"reward.{name} was a Python function given to exp.train, and a run's folder can't hold one. "
            "To go on with the run, repeat that call (`command` in its run.json) with 'run_dir=FOLDER'. "
            "For a new run, choose a reward, as in reward=custom reward.custom.function=my_module.fn."
        )
    return name


def from_python(
    name: Annotated[str, AfterValidator(_given)],
    kwargs: dict[str, Any] | None = None,
    messages: bool = False,
    factory: bool = False,
    *,
    setting: str,
) -> RewardFunction:
    return _as_reward(_GIVEN[name], name, kwargs or {}, messages, factory, setting)


def _as_reward(
    found: Any, function: str, kwargs: dict[str, Any], messages: bool, factory: bool, setting: str
) -> RewardFunction:
    if factory or isinstance(found, type):
        found, kwargs = _made_by(found, kwargs, function, setting), {}
    elif "Callable" in str(getattr(found, "__annotations__", {}).get("return")):
        raise UserError(f"{setting}.function={function} returns a function. {factory_advice(setting)}")
    bound = functools.partial(found, **kwargs)
    try:
        inspect.signature(bound)
    except ValueError:
        raise UserError(f"{setting}.kwargs: {function} doesn't take all of these: {', '.join(kwargs)}.") from None
    reward = as_reward_function(found if isinstance(found, RewardFunction) and not kwargs else bound)
    reward.description, reward.is_custom = f"calls {function}", True
    reward.takes_messages |= messages
    return reward


def factory_advice(setting: str) -> str:
    return f"To call it once with {setting}.kwargs and use the reward that it returns, set {setting}.factory=true."


def _made_by(factory: Callable[..., Any], kwargs: dict[str, Any], path: str, setting: str) -> Any:
    try:
        inspect.signature(factory).bind(**kwargs)
    except TypeError as error:
        raise UserError(f"{setting}.kwargs don't fit {path}: {error}. Set each as {setting}.kwargs.NAME.") from None
    if not callable(reward := factory(**kwargs)):
        raise UserError(f"{setting}.function={path} made {reward!r:.60}, which can't be called as a reward.")
    return reward
