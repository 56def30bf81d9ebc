"""Let several `async` calls take turns on one event loop, each with its own random numbers and settings."""

import asyncio
import contextvars
import random
import signal
import sqlite3
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from exp.errors import UserCodeError
from exp.user_code.calls import ABANDONED, Timeout, exits_as_errors, run_to_end
from exp.user_code.timeouts import TimeLimit

Isolation = Callable[[], AbstractContextManager[Any]]

_ISOLATIONS: contextvars.ContextVar[list[Isolation]] = contextvars.ContextVar("isolations")  # one, while its call runs


class TurnTakingLoop(asyncio.SelectorEventLoop):
    """It runs on the thread that waits for a result, until it is given a thread of its own."""

    has_thread = False

    def start(
        self, name: str, work: Coroutine[Any, Any, Any], timeout: Timeout, isolation: Isolation | None = None
    ) -> Callable[[], Any]:
        """Returns what waits for the result. Each turn of `work`, and of its tasks, runs inside `isolation`."""
        isolations, context = [isolation] if isolation else [], contextvars.copy_context()
        context.run(_ISOLATIONS.set, isolations)
        future: Future[Any] = context.run(asyncio.run_coroutine_threadsafe, _without_exit(name, work), self)
        future.add_done_callback(lambda _: isolations.clear())
        ABANDONED.get(Future()).add_done_callback(lambda _: future.cancel())

        def result() -> Any:
            with exits_as_errors(name):
                if not self.has_thread:
                    run_to_end(_end_of(future), self)
                return future.result()

        if not timeout.seconds:
            return result
        limit = TimeLimit(name, timeout.setting, timeout.seconds)
        limit.awaited = work
        return lambda: result() if future.done() else limit.run(result)

    def give_thread(self) -> None:
        def run() -> None:
            while not self.is_closed():
                with suppress(SystemExit):  # of a task, whose caller gets it too
                    self.run_forever()

        if not self.has_thread:
            self.has_thread = True
            threading.Thread(target=run, name="async rewards", daemon=True).start()

    def call_soon(self, callback: Callable[..., Any], *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        """Every turn of a task comes through here."""
        return super().call_soon(_take_turn, callback, *args, context=context)


def _take_turn(callback: Callable[..., Any], *args: Any) -> None:
    for isolation in _ISOLATIONS.get([]):
        with isolation():
            callback(*args)
        return
    callback(*args)


async def _without_exit(name: str, work: Coroutine[Any, Any, Any]) -> Any:
    """A SystemExit would stop the loop, and the other calls with it."""
    try:
        return await work
    except SystemExit as error:
        raise UserCodeError(f"{name} raised {error!r}") from error


async def _end_of(future: Future[Any]) -> None:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
    await ended.wait()


class MainThreadUse:
    """Whether some code sets an alarm or uses SQLite. On another thread that fails, and is often scored as 0."""

    was_seen = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """It slows the code. Under a profiler, which has the one hook, the worst is assumed."""
        if sys.getprofile():
            self.was_seen = True
            yield
            return
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _note(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            self.was_seen |= isinstance(getattr(function, "__self__", None), (sqlite3.Connection, sqlite3.Cursor))
        elif event == "call" and frame.f_code is signal.signal.__code__:
            self.was_seen |= frame.f_locals["signalnum"] == signal.SIGALRM


class GlobalGenerator(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    seeded: Callable[[int], Any]  # its state after that seed, found without touching it


def pythons_generators() -> list[GlobalGenerator]:
    """Python's and NumPy's, from which training draws nothing."""
    return [
        GlobalGenerator(random.getstate, random.setstate, lambda seed: random.Random(seed).getstate()),
        GlobalGenerator(np.random.get_state, np.random.set_state, lambda s: np.random.RandomState(s).get_state()),
    ]


def torchs_generators() -> list[GlobalGenerator]:
    def of(generator: torch.Generator) -> GlobalGenerator:
        def seeded(seed: int) -> torch.Tensor:
            return torch.Generator(generator.device).manual_seed(seed).get_state()

        return GlobalGenerator(generator.get_state, generator.set_state, seeded)

    gpus = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
    return [of(generator) for generator in (torch.default_generator, *gpus)]


class OwnRandomNumbers:
    """What one call finds in some global generators. They begin at its seed, and run on from turn to turn."""

    def __init__(self, generators: list[GlobalGenerator], seed: int) -> None:
        self._generators = generators
        self._first = self._states = [generator.seeded(seed) for generator in generators]

    @contextmanager
    def applied(self) -> Iterator[None]:
        others = self._exchange(self._states)
        try:
            yield
        finally:
            self._states = self._exchange(others)

    @property
    def were_used(self) -> bool:
        return not _are_equal(self._first, self._states)

    def _exchange(self, states: list[Any]) -> list[Any]:
        former = [generator.read() for generator in self._generators]
        for generator, state in zip(self._generators, states, strict=True):
            generator.write(state)
        return former


def watch_draws(generators: list[GlobalGenerator]) -> Callable[[], bool]:
    """Returns what says whether anything has drawn from them since."""
    before = [generator.read() for generator in generators]
    return lambda: not _are_equal(before, [generator.read() for generator in generators])


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple):
        return all(map(_are_equal, one, other))
    return bool((one == other).all() if isinstance(one, np.ndarray | torch.Tensor) else one == other)
