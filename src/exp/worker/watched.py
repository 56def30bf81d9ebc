"""A rank's side of its watchdog: how long it may be silent, its reports of progress, and its interruption."""

import faulthandler
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from types import FrameType

from exp.config.schema import RunConfig
from exp.config.trainer import timeout_of
from exp.progress import made_progress, seconds_without_progress
from exp.runs.folder import RunFolder
from exp.runs.outcome import beat, first_failure
from exp.runs.stop import WAKE

END_OF_REPORT = b"\0"
PROGRESS = b"+"  # any other report is a stack, or empty
_MOST_RESTARTS = 3

# A run that is over within one tick is spared the watchdog's imports. Its script may have put `exp` on the path.
_PROGRAM = """import select, sys
select.select([0], [], [], {tick})
sys.path.append({home!r})
from exp.worker.watchdog import main
main()"""
_USUAL_STALL = 7200
_SLOWEST_TICK = 5.0
AS_LONG_AS_IT_TAKES = timedelta(days=7)  # torch has no way to say so


@dataclass(frozen=True)
class StallLimits:
    """How many seconds may pass with no progress on any rank."""

    warn: float
    stall: float

    @classmethod
    def of(cls, config: RunConfig) -> "StallLimits":
        return cls(config.timeout.warn or math.inf, _stall_seconds(config) or math.inf)

    @property
    def first(self) -> float:
        return min(self.warn, self.stall)

    @property
    def tick(self) -> float:
        """Seconds between two looks."""
        return min(_SLOWEST_TICK, self.first / 8)


def _stall_seconds(config: RunConfig) -> float | None:
    """Whoever allows one call a long time expects it to be silent for that long."""
    timeout = config.timeout
    if timeout.stall != "auto":
        return timeout.stall
    allowed = [timeout.warn, timeout.reward, timeout.tool, timeout.env, config.trainer.get("ddp_timeout")]
    return float(max([_USUAL_STALL, *(2 * seconds for seconds in allowed if seconds)]))


def collective_timeout(config: RunConfig) -> timedelta:
    """A collective can't tell a slow rank from a hung one, so it leaves that to the watchdog where there is one."""
    if "ddp_timeout" in config.trainer or config.timeout.stall is None:
        return timeout_of(config.trainer)
    return AS_LONG_AS_IT_TAKES


@contextmanager
def watched(folder: RunFolder, rank: int, ranks: int, limits: StallLimits, terminal: int | None) -> Iterator[None]:
    """The watchdog is a process, since no thread runs in one that is stopped or whose C code holds the GIL."""
    made_progress()
    beat(folder)
    with ExitStack() as undo:
        watchdog = _WatchdogProcess(_command(folder, rank, ranks, limits), terminal)
        undo.callback(watchdog.close)
        reports = watchdog.reports
        over = threading.Event()
        reporter = threading.Thread(target=_report, args=(watchdog, folder, limits, over), daemon=True)
        reporter.start()
        undo.callback(reporter.join)
        undo.callback(over.set)
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, WAKE, signal.signal(WAKE, _Interrupter(folder)) or signal.SIG_DFL)
        faulthandler.register(WAKE, reports, chain=True)  # its handler is C, and needs no GIL
        undo.callback(faulthandler.unregister, WAKE)
        yield


class _WatchdogProcess:
    def __init__(self, command: list[str], terminal: int | None) -> None:
        self._command, self._terminal, self._restarts = command, terminal, 0
        self._reading, self.reports = os.pipe()
        os.set_blocking(self.reports, False)  # a watchdog that doesn't read must not hold the rank up
        self._process = self._start()

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def restart(self) -> None:
        self._restarts += 1
        with suppress(OSError):
            if self._restarts <= _MOST_RESTARTS:
                self._process = self._start()
            elif self._restarts == _MOST_RESTARTS + 1:
                warning = b"warning  a rank's watchdog keeps ending, so its hang would go unnoticed. See its log.\n"
                os.write(self._terminal or 1, warning)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._reading)
        os.close(self.reports)

    def _start(self) -> subprocess.Popen[bytes]:
        with _signals_blocked():
            return subprocess.Popen(self._command, stdin=self._reading, stdout=self._terminal)


def _command(folder: RunFolder, rank: int, ranks: int, limits: StallLimits) -> list[str]:
    program = _PROGRAM.format(tick=limits.tick, home=str(Path(__file__).parents[2]))
    arguments = [folder.path, rank, ranks, os.getpid(), limits.warn, limits.stall, folder.read_record().started]
    return [sys.executable, "-P", "-c", program, *map(str, arguments)]


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """A child inherits that. What asks the run to stop reaches the whole job, and the watchdog must outlast it."""
    asking = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, asking)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _report(watchdog: _WatchdogProcess, folder: RunFolder, limits: StallLimits, over: threading.Event) -> None:
    """Stacks are taken here where possible: without the GIL, reading a running thread's can crash the process."""
    reports, looked = watchdog.reports, time.monotonic()
    while not over.wait(limits.tick):
        before, looked = looked, time.monotonic()
        silence = seconds_without_progress()
        if silence > limits.first / 2:
            faulthandler.dump_traceback(reports)
        with suppress(BlockingIOError):
            os.write(reports, END_OF_REPORT + (PROGRESS if silence < looked - before else b"") + END_OF_REPORT)
        if watchdog.has_ended and not first_failure(folder):  # on which it ends by itself
            watchdog.restart()


class _Interrupter:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._has_raised = folder, False

    def __call__(self, _: int, __: FrameType | None) -> None:
        if not self._has_raised and first_failure(self._folder):
            self._has_raised = True
            raise KeyboardInterrupt
