"""Wait for the user's async code from ours, which is not async."""

import asyncio
from collections.abc import Awaitable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def run_to_end(awaitable: Awaitable[T], loop: asyncio.AbstractEventLoop) -> T:
    """A thread can run one loop at a time, and a notebook's is already running its own."""
    if not _has_running_loop():
        return loop.run_until_complete(awaitable)
    future = asyncio.ensure_future(awaitable, loop=loop)
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(loop.run_until_complete, future).result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(future.cancel)
            raise


def run_once(coroutine: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, in a notebook too."""
    if not _has_running_loop():
        return asyncio.run(coroutine)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
