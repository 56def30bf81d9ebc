"""Wait for the user's async code from ours, which is not async."""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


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


def in_background(work: Callable[[], T]) -> tuple[int, Future[T]]:
    """A thread's id and its result. Unlike a pool's thread, it doesn't keep the process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            if not future.done():
                future.set_exception(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
    thread.start()
    return thread.ident or 0, future


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
