"""The event loop on which async tools, environments and agents run, so that they can share clients and locks.

Their time limits are kept from another loop, since a call may block this one.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from exp.user_code.calls import Timeout, exits_as_errors
from exp.user_code.timeouts import TimedOut, in_background, interrupt_thread, place_of

_TIME_TO_CANCEL = 1.0  # seconds


class _Call:
    def __init__(self, name: str, work: Callable[[], Awaitable[Any]]) -> None:
        self._name, self._work = name, work
        self.started: Future[asyncio.Task[Any] | None] = Future()
        self.ended: Future[Any] = Future()
        self.awaited: Any = None

    async def run(self) -> None:
        if not self.started.set_running_or_notify_cancel():
            return
        self.ended.set_running_or_notify_cancel()
        self.started.set_result(asyncio.current_task())
        try:
            with exits_as_errors(self._name):
                self.awaited = self._work()
                self.ended.set_result(await self.awaited)
        except BaseException as error:  # a future can't carry a StopIteration into a coroutine
            self.ended.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)

    def cancel(self) -> asyncio.Task[Any] | None:
        """Returns its task, if it has begun."""
        if task := None if self.started.cancel() else self.started.result():
            task.get_loop().call_soon_threadsafe(task.cancel)
        return task


class _SharedLoop:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = 0
        self._queued: deque[_Call] = deque()

    def submit(self, call: _Call) -> None:
        with self._lock:
            self._queued.append(call)
            asyncio.run_coroutine_threadsafe(self._run_next(), self._loop or self._start())

    def abandon(self, blocked: asyncio.AbstractEventLoop) -> None:
        """The calls that have not begun go to a new loop."""
        with self._lock:
            if blocked is self._loop:
                interrupt_thread(self._thread)
                loop = self._start()
                for _ in range(len(self._queued)):
                    asyncio.run_coroutine_threadsafe(self._run_next(), loop)

    def _start(self) -> asyncio.AbstractEventLoop:
        loop = self._loop = asyncio.new_event_loop()

        def run() -> None:
            while True:
                with suppress(BaseException):  # `sys.exit` in a task stops its loop
                    loop.run_forever()

        self._thread, _ = in_background(run)
        return loop

    async def _run_next(self) -> None:
        with self._lock:
            call = self._queued.popleft() if self._queued and asyncio.get_running_loop() is self._loop else None
        if call:
            await call.run()


_shared = _SharedLoop()


async def call_async(name: str, work: Callable[[], Awaitable[Any]], timeout: Timeout) -> Any:
    """What `work` comes to on the shared loop. Await this on any other. Its time counts from when it begins."""
    call = _Call(name, work)
    ended = asyncio.wrap_future(call.ended)
    _shared.submit(call)
    try:
        await asyncio.wrap_future(call.started)
        if (await asyncio.wait([ended], timeout=timeout.seconds))[0]:
            return ended.result()
        raise TimedOut.at(place_of(call.awaited), name, timeout.setting, timeout.seconds or 0)
    finally:
        if not ended.done() and (task := call.cancel()):
            await asyncio.wait([ended], timeout=_TIME_TO_CANCEL)
            if getattr(call.awaited, "cr_running", False):
                _shared.abandon(task.get_loop())
        if not ended.cancel():
            ended.exception()  # or asyncio would log it as lost
