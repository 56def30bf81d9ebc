"""`reward=custom`: the user's own function."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator

from exp.config.components import import_object
from exp.errors import UserError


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
) -> Callable[..., Any]:
    found = import_object(function, "function")
    kwargs = kwargs or {}
    if factory or isinstance(found, type):
        found, kwargs = _made_by(found, kwargs, function, setting), {}
    elif "Callable" in str(getattr(found, "__annotations__", {}).get("return")):
        raise UserError(f"{setting}.function={function} returns a function. {factory_advice(setting)}")
    reward: Any = functools.partial(found, **kwargs)
    try:
        inspect.signature(reward)
    except ValueError:
        raise UserError(f"{setting}.kwargs: {function} doesn't take all of these: {', '.join(kwargs)}.") from None
    reward.description, reward.takes_messages = f"calls {function}", messages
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
