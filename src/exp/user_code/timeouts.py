"""Stop a call that is past its time limit, and say where it was.

On the main thread it runs in place, and a signal interrupts it as Ctrl-C would. In another thread, code that sets an
alarm of its own (math-verify, most runners of unit tests) would fail, and often score 0 without a word. No signal
reaches the other threads, so a call from one of those gets a thread that can be abandoned.
"""

import contextvars
import ctypes
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from exp.errors import UserCodeError

T = TypeVar("T")
Frames = Iterable[tuple[FrameType, int]]  # each with its line, from the innermost

_SIGNAL = signal.SIGVTALRM  # SIGALRM is left to the user's code
_AGAIN = 1.0  # seconds between interruptions of code that goes on
_LIBRARIES = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<frozen")


class TimedOut(UserCodeError):
    """A reward, a tool or an environment took longer than its setting allows."""

    @classmethod
    def at(cls, place: str, name: str, setting: str, seconds: float) -> "TimedOut":
        return cls(f"{name} took over {setting}={seconds:g} seconds, at {place}")


class Interruption(BaseException):
    """Raised inside code that is past its limit. `except Exception` lets it through."""


class TimeLimit:
    """For one call."""

    def __init__(self, name: str, setting: str, seconds: float) -> None:
        self.awaited: Any = None  # the coroutine that the call is waiting for
        self._name, self._setting, self._seconds = name, setting, min(seconds, threading.TIMEOUT_MAX)
        self._deadline, self._is_running = time.monotonic() + seconds, False
        self._stuck_at: str | None = None
        self._interrupted_at = 0.0

    def run(self, work: Callable[[], T]) -> T:
        on_main = threading.current_thread() is threading.main_thread()
        try:
            result = self._in_place(work) if on_main else self._in_a_thread(work)
        except (Exception, Interruption):
            if self._stuck_at is None:
                raise
        if self._stuck_at is not None:  # even if it caught the interruption and returned something
            raise TimedOut.at(self._stuck_at, self._name, self._setting, self._seconds)
        return result

    def _in_place(self, work: Callable[[], T]) -> T:
        with self._signalling():
            try:
                self._is_running = True
                return work()
            finally:
                self._is_running = False

    @contextmanager
    def _signalling(self) -> Iterator[None]:
        outer, tracer, ended = signal.getsignal(_SIGNAL), sys.gettrace(), threading.Event()

        def handle(number: int, frame: FrameType | None) -> None:
            if callable(outer):  # a tool's limit is inside its environment's
                outer(number, frame)
            if self._is_running and time.monotonic() >= self._deadline:
                self._interrupt(list(traceback.walk_stack(frame)))

        def watch(thread: int) -> None:
            pause = self._deadline - time.monotonic()
            while not ended.wait(pause):
                signal.pthread_kill(thread, _SIGNAL)
                pause = _AGAIN

        signal.signal(_SIGNAL, handle)
        # A regular expression or a huge power keeps the watcher from running, but not the clock of CPU time.
        timer = signal.setitimer(signal.ITIMER_VIRTUAL, self._seconds, _AGAIN)
        watcher = threading.Thread(target=watch, args=(threading.get_ident(),), daemon=True)
        try:
            watcher.start()
            yield
        finally:
            ended.set()
            signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
            watcher.join()
            signal.signal(_SIGNAL, outer if callable(outer) else signal.SIG_IGN)  # by default, a late one would kill
            sys.settrace(tracer)

    def _interrupt(self, stack: list[tuple[FrameType, int]]) -> None:
        frames = self._frames_of_the_call(stack)
        if self._stuck_at is None:
            self._stuck_at, self._interrupted_at = _place(frames), time.monotonic()
        elif time.monotonic() - self._interrupted_at < _AGAIN / 2:  # both clocks went off: let it clean up
            return
        else:  # a bare `except` caught the last one
            sys.settrace(lambda *_: None)
            for frame in (frame for frame, _ in frames if _is_users(frame)):
                frame.f_trace = _interrupt_next_line
        raise Interruption

    def _in_a_thread(self, work: Callable[[], T]) -> T:
        thread, future = in_background(work)
        if wait([future], self._seconds).done:
            return future.result()
        frame = sys._current_frames().get(thread)
        self._stuck_at = _place(self._frames_of_the_call(traceback.walk_stack(frame) if frame else []))
        if not future.done():  # or a busy loop would slow the rest of the run
            interrupt_thread(thread)
        raise Interruption

    def _frames_of_the_call(self, stack: Frames) -> list[tuple[FrameType, int]]:
        frames = []
        for frame, line in stack:
            if frame.f_code is TimeLimit._in_place.__code__ and frame.f_locals["self"] is self:
                break
            frames.append((frame, line))
        return [*_inside(self.awaited), *frames]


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


def interrupt_thread(thread: int) -> None:
    """It takes effect at the thread's next line of Python."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Interruption))


def place_of(coroutine: Any) -> str:
    return _place(list(_inside(coroutine)))


def _interrupt_next_line(frame: FrameType, event: str, _: Any) -> Any:
    """A trace function. That line is the `except` itself, which can't catch what is raised there."""
    if event == "line":
        raise Interruption
    return _interrupt_next_line


def _inside(coroutine: Any) -> Frames:
    """One that waits is on no thread's stack. One that blocks its loop may be on another thread's, in a notebook."""
    if not (frame := getattr(coroutine, "cr_frame", None)):
        return
    if not coroutine.cr_running:
        yield from _inside(coroutine.cr_await)
        yield frame, frame.f_lineno
        return
    for stack in (list(traceback.walk_stack(top)) for top in sys._current_frames().values()):
        if frame in (callers := [caller for caller, _ in stack]):
            yield from stack[: callers.index(frame) + 1]


def _is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_LIBRARIES)


def _place(frames: list[tuple[FrameType, int]]) -> str:
    """The last line of the user's own code, if it passed through any."""
    own = [(frame, line) for frame, line in frames if _is_users(frame)]
    places = (f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}" for frame, line in own or frames)
    return next(places, "its very end")
