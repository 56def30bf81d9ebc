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
    *,
    setting: str = "reward.custom",
) -> Callable[..., Any]:
    found = import_object(function, "function")
    kwargs = kwargs or {}
    reward: Any = functools.partial(found(**kwargs)) if isinstance(found, type) else functools.partial(found, **kwargs)
    try:
        inspect.signature(reward)
    except ValueError:
        raise UserError(f"{setting}.kwargs: {function} doesn't take all of these: {', '.join(kwargs)}.") from None
    reward.description = f"calls {function}"
    return reward
