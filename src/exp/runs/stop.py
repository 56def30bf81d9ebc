"""Signals that ask a run to stop: Ctrl-C, SIGTERM, a closed terminal, and SLURM's warning of the time limit."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Literal

from exp.progress import note_stop_request

Ending = Literal["finished", "paused", "interrupted", "failed"]  # of one attempt

TIME_LIMIT_WARNING = signal.SIGUSR2  # the one that submitit asks SLURM for
WAKE = signal.SIGURG  # has a rank give its stack, and stop if the run has ended. Other processes ignore it.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, TIME_LIMIT_WARNING)


class Stop:
    """A signal raises KeyboardInterrupt, unless the stop is deferred. Then it is noted, and a second Ctrl-C insists."""

    def __init__(self, on_deferred: Callable[[], None] = lambda: None) -> None:
        self.received: int | None = None
        self.pauses = False  # at the end of a search's round
        self._on_deferred = on_deferred
        self._deferred = False

    @property
    def is_wanted(self) -> bool:
        return bool(self.received or self.pauses)

    def ending_by(self, error: type[BaseException] | None) -> Ending:
        """A paused run goes on without the user, in a search's next round or when SLURM has requeued it."""
        if error is None or not issubclass(error, KeyboardInterrupt):
            return "failed" if error else "finished"
        return "paused" if self.pauses or self.received == TIME_LIMIT_WARNING else "interrupted"

    def defer(self) -> None:
        """From now on there is work to save: the caller will look at `received`, and stop by itself."""
        self._deferred = True

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        # nohup has a signal ignored, and None is a handler from outside Python, which we could not put back.
        heeded = [number for number in _SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
        previous = {number: signal.signal(number, self._handle) for number in heeded}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            note_stop_request(False)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self.received:  # the same request often arrives twice: from SLURM, and from the parent
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            return
        self.received = number
        if not self._deferred:
            raise KeyboardInterrupt
        note_stop_request(True)
        self._on_deferred()
