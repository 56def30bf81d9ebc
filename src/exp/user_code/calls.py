"""Call the user's code so that it can only return, or fail with an ordinary exception."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import NoneType
from typing import Any

from exp.errors import UserCodeError
from exp.event_loop import run_to_end
from exp.user_code.timeouts import Interruption, TimeLimit

_IMMUTABLE = frozenset((str, int, float, bool, bytes, NoneType))


@dataclass(frozen=True)
class Timeout:
    setting: str
    seconds: float | None = None


def call(name: str, work: Callable[[], Any], timeout: Timeout, loop: asyncio.AbstractEventLoop | None = None) -> Any:
    """What `work` returns, awaited if need be. With no limit it runs on this thread, and nothing else does."""
    limit = TimeLimit(name, timeout.setting, timeout.seconds) if timeout.seconds else None

    def to_the_end() -> Any:
        with exits_as_errors(name):
            if not inspect.isawaitable(result := work()):
                return result
            if limit:
                limit.awaited = result
            return run_to_end(result, loop)

    return limit.run(to_the_end) if limit else to_the_end()


@contextmanager
def exits_as_errors(name: str, kind: type[Exception] = UserCodeError) -> Iterator[None]:
    """`sys.exit(0)` would pass for success, and a CancelledError get past every handler. Ctrl-C stays what it is."""
    try:
        yield
    except (Exception, KeyboardInterrupt, Interruption):
        raise
    except BaseException as error:
        raise kind(f"{name} raised {error!r}") from error


def copied(value: Any) -> Any:
    """A deep copy that is quick on long lists of numbers, and in which no two rows share a list or a dict."""
    if type(value) in _IMMUTABLE:
        return value
    if type(value) is list:
        return list(value) if _IMMUTABLE.issuperset(map(type, value)) else [copied(item) for item in value]
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return copy.deepcopy(value)
