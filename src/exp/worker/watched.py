"""A rank's side of its watchdog: it reports progress, gives its stack, and lets itself be interrupted."""

import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType

from exp.progress import made_progress, seconds_without_progress
from exp.runs.folder import RunFolder
from exp.runs.heartbeat import beat
from exp.runs.outcome import first_failure
from exp.runs.stop import WAKE
from exp.worker.limits import Limits

END_OF_REPORT = b"\0"
PROGRESS = b"+"  # any other report is a stack, or empty

# A run that is over within one tick is spared the watchdog's imports. Its script may have put `exp` on the path.
_PROGRAM = """import select, sys
select.select([0], [], [], {tick})
sys.path.append({home!r})
from exp.worker.watchdog import main
main()"""


@contextmanager
def watched(folder: RunFolder, rank: int, ranks: int, limits: Limits, terminal: int | None) -> Iterator[None]:
    """The watchdog is a process, since no thread runs in one that is stopped or whose C code holds the GIL."""
    made_progress()
    beat(folder)
    with ExitStack() as undo:
        reading, reports = os.pipe()
        undo.callback(os.close, reports)
        os.set_blocking(reports, False)  # a watchdog that doesn't read must not hold the rank up
        with _signals_blocked(), os.fdopen(reading, "rb") as stdin:
            watchdog = subprocess.Popen(_command(folder, rank, ranks, limits), stdin=stdin, stdout=terminal)
        undo.callback(watchdog.wait)
        undo.callback(watchdog.kill)
        over = threading.Event()
        reporter = threading.Thread(target=_report, args=(reports, limits, over, terminal), daemon=True)
        reporter.start()
        undo.callback(reporter.join)
        undo.callback(over.set)
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, WAKE, signal.signal(WAKE, _Interrupter(folder)) or signal.SIG_DFL)
        faulthandler.register(WAKE, reports, chain=True)  # its handler is C, and needs no GIL
        undo.callback(faulthandler.unregister, WAKE)
        yield


def _command(folder: RunFolder, rank: int, ranks: int, limits: Limits) -> list[str]:
    program = _PROGRAM.format(tick=limits.tick, home=str(Path(__file__).parents[2]))
    arguments = [folder.path, rank, ranks, os.getpid(), limits.warn, limits.stall, folder.read_record().get("started")]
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


def _report(reports: int, limits: Limits, over: threading.Event, terminal: int | None) -> None:
    """Stacks are taken here where possible: without the GIL, reading a running thread's can crash the process."""
    looked = time.monotonic()
    while not over.wait(limits.tick):
        before, looked = looked, time.monotonic()
        silence = seconds_without_progress()
        if silence > limits.first / 2:
            faulthandler.dump_traceback(reports)
        try:
            os.write(reports, END_OF_REPORT + (PROGRESS if silence < looked - before else b"") + END_OF_REPORT)
        except BlockingIOError:
            continue
        except BrokenPipeError:
            with suppress(OSError):
                os.write(terminal or 1, b"warning  a rank's watchdog has ended, so its hang would go unnoticed\n")
            return


class _Interrupter:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._has_raised = folder, False

    def __call__(self, _: int, __: FrameType | None) -> None:
        if not self._has_raised and first_failure(self._folder):
            self._has_raised = True
            raise KeyboardInterrupt
