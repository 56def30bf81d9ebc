"""Find the programs that one run of an agent has started, by a mark in their environment that their own inherit."""

import os
import secrets
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import psutil

_MARK = "EXP_EPISODE"
_BEFORE_ENV = 10  # Popen's parameters
_MOST_SEARCHES = 20  # on a busy machine there is always a new process
_BUSY = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
_ADOPTER: ContextVar["Children"] = ContextVar("children")


class Children:
    def __init__(self) -> None:
        self._mark = secrets.token_hex(8)
        self._older: set[int] | None = None  # the processes from before the first child, if there has been one

    def marked(self, variables: Mapping[str, str]) -> dict[str, str]:
        """The environment for a child that is about to start."""
        self._older = self._older or set(psutil.pids())
        return {**variables, _MARK: self._mark}

    def adopt(self) -> None:
        """Mark what this thread or task starts from now on, through `subprocess` or `asyncio`."""
        _mark_what_popen_starts()
        _ADOPTER.set(self)

    def kill(self) -> None:
        """Even those that have lost their parent, or left its group."""
        own, seen, until = [], set(self._older or ()), time.monotonic() + 1
        for _ in range(_MOST_SEARCHES if self._older else 0):  # one may start another before it is killed, or ends
            if not (new := set(psutil.pids()) - seen):
                break
            seen |= new
            for process in [one for pid in new for one in self._family(pid, until)]:
                with suppress(psutil.Error):
                    own += [process] if process.ppid() == os.getpid() else []
                    process.kill()
        psutil.wait_procs(own, timeout=1)  # or they would stay as zombies

    def _family(self, pid: int, until: float) -> list[psutil.Process]:
        with suppress(psutil.Error, OSError):
            if _environment(process := psutil.Process(pid), until).get(_MARK) == self._mark:
                return [process, *process.children(recursive=True)]
        return []


def _environment(process: psutil.Process, until: float) -> dict[str, str]:
    """It reads as empty while the process is loading a program, which a child that has just started may be."""
    while not (variables := process.environ()) and process.status() in _BUSY and time.monotonic() < until:
        time.sleep(0.001)
    return variables or process.environ()


@cache
def _mark_what_popen_starts() -> None:
    """Python has no hook for that. The patch stays, as an abandoned thread may, and does nothing outside an agent."""
    start: Any = subprocess.Popen.__init__

    @wraps(start)
    def marking(process: Any, *arguments: Any, **options: Any) -> None:
        if (children := _ADOPTER.get(None)) and len(arguments) <= _BEFORE_ENV:
            options["env"] = children.marked(os.environ if options.get("env") is None else options["env"])
        start(process, *arguments, **options)

    subprocess.Popen.__init__ = marking  # type: ignore[method-assign, assignment]
