"""The process beside each rank. It says when no rank makes progress, and ends a rank that outlasts its run.

The limits apply to silence, and not to a step's length. A sampled token, a pass through the model, a reward's answer,
a turn of an episode and steady reading or writing of files all count as progress, on any rank. Nothing is saved when
a stalled run is stopped, since a save needs every rank. A watchdog can't act while the run's file system hangs.
"""

import os
import re
import select
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from exp.errors import Exit, UserError
from exp.runs.folder import RunFolder
from exp.runs.outcome import (
    LIBRARIES,
    Outcome,
    beat,
    claim_failure,
    ended_early,
    first_failure,
    last_beat,
    mark_stalled,
)
from exp.runs.scrubbing import scrub
from exp.runs.stop import WAKE
from exp.runs.terminal.text import command_for, inert
from exp.worker.watched import END_OF_REPORT, PROGRESS, StallLimits

_TIME_TO_ANSWER = 2  # seconds
_TIME_TO_END = 10  # seconds
_SLOWEST_TRANSFER = 100_000  # bytes a second
_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
_INNERMOST = 6  # frames of the main thread that are shown whoever wrote them
_MOST_LINES = 16


class Rank:
    """The parent of this process, seen from outside."""

    def __init__(self, pid: int) -> None:
        self.process = psutil.Process(pid)
        self._unread = self._stack = b""
        self._bytes_heard = 0
        self._heard_at, self._moved = time.monotonic(), self._bytes_moved()

    @property
    def is_alive(self) -> bool:
        return os.getppid() == self.process.pid

    def progresses_within(self, seconds: float) -> bool:
        """Downloading, loading and saving are single calls into libraries, and show only in the bytes that move."""
        reported, before = PROGRESS in self._listen(seconds), self._moved
        self._moved = self._bytes_moved()
        return reported or self._moved - before > _SLOWEST_TRANSFER * seconds

    def stack(self, tick: float) -> str:
        if not self._stack or time.monotonic() - self._heard_at > 2 * tick:  # no thread of Python gets to run
            self.process.send_signal(WAKE)
            self._listen(_TIME_TO_ANSWER)
            return (self._unread or self._stack).decode(errors="replace")
        return self._stack.decode(errors="replace")

    def end(self, patience: float) -> bool:
        """Returns whether it had to be killed."""
        self.process.send_signal(WAKE)
        self._listen(patience)
        if killed := self.is_alive:
            for process in [*self.process.children(recursive=True), self.process]:
                with suppress(psutil.Error):
                    if process.pid != os.getpid():
                        process.kill()
        return killed

    def _listen(self, seconds: float) -> list[bytes]:
        deadline, heard = time.monotonic() + seconds, []
        while self.is_alive and (left := deadline - time.monotonic()) > 0:
            if not select.select([sys.stdin], [], [], min(left, 0.5))[0]:
                continue
            if not (data := os.read(sys.stdin.fileno(), 2**16)):
                time.sleep(0.1)
            self._bytes_heard += len(data)
            *reports, self._unread = (self._unread + data).split(END_OF_REPORT)
            for report in reports:
                self._heard_at, self._stack = time.monotonic(), b"" if report == PROGRESS else report or self._stack
            heard += reports
        return heard

    def _bytes_moved(self) -> int:
        """Without its reports, and without its log, which a loop that retries for ever would fill."""
        with suppress(psutil.Error, OSError, AttributeError):  # only Linux counts all of these
            counted, logged = self.process.io_counters(), os.fstat(sys.stderr.fileno()).st_size
            return int(counted.read_bytes + counted.write_chars - logged - self._bytes_heard)
        return 0


class Watchdog:
    def __init__(self, folder: RunFolder, number: int, rank: Rank, limits: StallLimits) -> None:
        self._folder, self._number, self._rank, self._limits = folder, number, rank, limits
        self._last_beat = last_beat(folder)
        self._silence, self._has_warned = 0.0, False

    def watch(self) -> None:
        """Until the rank is gone."""
        while self._rank.is_alive:
            self._look()
            if not self._rank.is_alive:
                return
            if self._silence >= self._limits.stall:
                self._stop()
            elif failure := self._failure():
                self._end_rank(failure)
            elif self._silence >= self._limits.warn and not self._has_warned:
                self._warn()

    def _look(self) -> None:
        """Silence is counted in looks, so neither another machine's clock nor a suspension adds to it."""
        if progressed := self._rank.progresses_within(self._limits.tick):
            beat(self._folder)
        before, self._last_beat = self._last_beat, last_beat(self._folder)
        if not progressed and self._last_beat == before:
            self._silence += self._limits.tick
            return
        if self._has_warned:
            mark_stalled(self._folder, False)
            self._say_once("note     the run is making progress again")
        self._silence, self._has_warned = 0.0, False

    def _failure(self) -> Outcome | None:
        with suppress(OSError, ValueError):
            return first_failure(self._folder)
        return None

    def _warn(self) -> None:
        self._has_warned = True
        mark_stalled(self._folder, True)
        stall = self._limits.stall
        limit = f"It is stopped at {stall:g} s (timeout.stall)." if stall < float("inf") else "timeout.stall is off."
        self._say_once(f"warning  no rank has made progress for {self._limits.warn:g} s (timeout.warn). {limit}")
        self._show_stack()

    def _stop(self) -> None:
        if not self._has_warned:
            mark_stalled(self._folder, True)
            self._show_stack()
            time.sleep(self._limits.tick + _TIME_TO_ANSWER)  # for the other ranks to show theirs
        message = (
            f"No rank made progress for {self._limits.stall:g} s, so the run was stopped. If it was only slow, "
            f"raise timeout.stall. Each rank's stack is in its log in {self._folder}/logs/"
        )
        claim_failure(self._folder, stall := Outcome(Exit.FAILED, message, stalled=True))
        self._end_rank(stall)

    def _end_rank(self, failure: Outcome) -> None:
        if self._rank.end(min(_TIME_TO_END, self._limits.stall / 2)):
            _say(f"Rank {self._number} didn't answer, and was killed. {failure.message}")
        sys.exit()

    def _show_stack(self) -> None:
        process = self._rank.process
        if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            dump, lines = "", [f"is stopped by a signal or a debugger. To let it go on: kill -CONT {process.pid}"]
        else:
            dump = self._rank.stack(self._limits.tick)
            lines = _summarize_stack(dump) or [f"gives no stack, and is in the state {process.status()}"]
        title = f"Rank {self._number} (process {process.pid} on {os.uname().nodename})"
        _write(sys.stderr.fileno(), f"{title}, at {time.ctime()}, with no progress:\n{dump or lines[0]}\n")
        _say(title, *(f"  {line}" for line in lines))

    def _say_once(self, line: str) -> None:
        if self._number == 0:
            _say(line)


def _summarize_stack(dump: str) -> list[str]:
    """From faulthandler's dump, the main thread's innermost frames, and the user's own in any thread."""
    *others, main = [_FRAME.findall(thread) for thread in dump.strip().split("\n\n")]  # the oldest comes last
    lines = [_line(frame) for depth, frame in enumerate(main) if depth < _INNERMOST or _is_users(frame)]
    lines += [f"{_line(frame)}, in another thread" for frames in others for frame in frames if _is_users(frame)]
    return list(dict.fromkeys(lines))[:_MOST_LINES]


def _is_users(frame: tuple[str, ...]) -> bool:
    return not frame[0].startswith(LIBRARIES)


def _line(frame: tuple[str, ...]) -> str:
    return "at {}:{} in {}".format(*frame)


def _say(*lines: str) -> None:
    _write(sys.stdout.fileno(), "".join(f"{inert(line)}\n" for line in lines))


def _write(descriptor: int, text: str) -> None:
    """Write in one piece, since other ranks write there too. The disk may be full, or the reader gone."""
    with suppress(OSError):
        os.write(descriptor, text.encode(errors="replace"))


def _report_loss(folder: RunFolder, number: int, ranks: int, started: str) -> None:
    """A rank that ends in order ends its watchdog first. Others would wait for this one, if its status was 0."""
    if first_failure(folder):
        return
    if ranks == 1:
        _say(f"{ended_early(number).message} To go on: {command_for('resume', folder)}")
        return
    time.sleep(_TIME_TO_ANSWER)  # whoever started the rank may know why it ended
    record = folder.read_record()
    if (record.status, record.started) == ("running", started):
        claim_failure(folder, ended_early(number))


def main() -> None:
    path, number, ranks, pid, warn, stall, started = sys.argv[1:]
    folder = RunFolder(Path(path))
    with suppress(UserError):
        folder.read_saved_config()  # which names the run's secrets
    try:
        with suppress(psutil.NoSuchProcess):
            Watchdog(folder, int(number), Rank(int(pid)), StallLimits(float(warn), float(stall))).watch()
    finally:
        scrub(folder.logs / f"rank{number}.log")  # a rank that was killed couldn't
    with suppress(OSError):
        _report_loss(folder, int(number), int(ranks), started)
