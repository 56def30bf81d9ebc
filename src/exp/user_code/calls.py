"""Call the user's code so that it can only return, or fail with an ordinary exception."""

import asyncio
import copy
import inspect
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import NoneType
from typing import Any, TypeVar

from exp.errors import UserCodeError
from exp.user_code.timeouts import Interruption, TimeLimit, in_background

_IMMUTABLE = frozenset((str, int, float, bool, bytes, NoneType))
T = TypeVar("T")
ABANDONED: ContextVar[Future[None]] = ContextVar("abandoned")  # done once nobody waits for this context's calls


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


def run_to_end(awaitable: Awaitable[T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    """In `loop`, or in a new one. A thread can run one loop at a time, and a notebook's is already running its own."""
    started: Future[asyncio.Task[T]] = Future()

    async def awaiting() -> T:
        started.set_result(asyncio.current_task())  # type: ignore[arg-type]
        return await awaitable

    def run() -> T:
        return loop.run_until_complete(awaiting()) if loop else asyncio.run(awaiting())

    try:
        return in_background(run)[1].result() if _has_running_loop() else run()
    finally:
        if started.done() and not (task := started.result()).done():  # the wait was interrupted
            with suppress(RuntimeError):  # its loop has closed
                task.get_loop().call_soon_threadsafe(task.cancel)


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
