"""The terminal while a run is going: its plan and its progress."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from exp.config.redaction import redact_error
from exp.progress import seconds_without_progress
from exp.runs.terminal.text import duration, forgiving, format_figure, inert, print_error

_SECONDS_BETWEEN_PLAIN_LINES = 10
_SECONDS_OF_SILENCE = 15


def new_console(file: TextIO | None = None) -> Console:
    stream = forgiving(file or sys.stdout, _complain)
    console = Console(file=stream, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 240  # a log has no right margin
    return console


def _complain(error: OSError) -> None:
    print_error(f"Some output could not be shown ({error.strerror}). That doesn't stop a run.")


def print_labelled(console: Console, lines: Iterable[tuple[str, str]]) -> None:
    for label, text in lines:
        shown = redact_error(text) if label in ("warning", "note") else text  # which may quote an error
        console.print(Text.assemble((f"{label:<9}", "bold"), inert(shown)))


@contextmanager
def showing_progress(console: Console, what: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields a function to call for each of `total` items. Long work gets a line now and then, and quick work none.

    A thread prints them, since the replies of one batch may all end at its very end.
    """
    began, ended, done = time.monotonic(), threading.Event(), 0

    def advance() -> None:
        nonlocal done
        done += 1

    def show() -> None:
        while not ended.wait(pause := max(_SECONDS_OF_SILENCE, (time.monotonic() - began) / 10)):
            if seconds_without_progress() < pause + _SECONDS_OF_SILENCE:  # of a hang, the watchdog tells
                print_labelled(console, [("eval", _describe_progress(what, done / total, time.monotonic() - began))])

    thread = threading.Thread(target=show, name="progress", daemon=True)
    if total:
        thread.start()
    try:
        yield advance
    finally:
        ended.set()
        if total:
            thread.join()


def _describe_progress(what: str, share: float, seconds: float) -> str:
    if share >= 1:
        return f"scoring {what}, after {duration(seconds)}"
    left = f", about {duration(seconds * (1 - share) / share)} left" if share >= 0.1 else ""
    return f"{int(100 * share)}% of {what} after {duration(seconds)}{left}"


class TrainingProgress:
    """A bar on a terminal, and plain lines anywhere else."""

    def __init__(self, console: Console, first_step: int, last_step: int) -> None:
        self._console = console
        self._first_step, self._last_step = first_step, last_step
        self._started = self._last_line = time.monotonic()
        self._bar = Progress(
            TextColumn("training", style="bold"),
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            console=console,
            disable=not console.is_terminal,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=last_step, completed=first_step)
        self._bar.start()

    def update(self, step: int, name: str, value: float | None) -> None:
        now = time.monotonic()
        remaining = (now - self._started) / (step - self._first_step) * (self._last_step - step)
        shown = value if isinstance(value, int) else format_figure(value)
        status = f"{name} {shown}  ETA {timedelta(seconds=round(remaining))}"
        self._bar.update(self._task, completed=step, description=status)
        due = step in (self._first_step + 1, self._last_step) or now - self._last_line >= _SECONDS_BETWEEN_PLAIN_LINES
        if due and not self._console.is_terminal:
            self._console.print(f"step {step}/{self._last_step}  {status}")
            self._last_line = now

    def close(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()
