"""Find the programs that one run of an agent has started, by a mark in their environment that their own inherit."""

import os
import secrets
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import psutil

_MARK = "EXP_EPISODE"
_BEFORE_ENV = 10  # Popen's parameters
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
        found = [one for pid in set(psutil.pids()) - self._older for one in self._family(pid)] if self._older else []
        own = []
        for process in found:
            with suppress(psutil.Error):
                own += [process] if process.ppid() == os.getpid() else []
                process.kill()
        psutil.wait_procs(own, timeout=1)  # or they would stay as zombies

    def _family(self, pid: int) -> list[psutil.Process]:
        with suppress(psutil.Error, OSError):
            if (process := psutil.Process(pid)).environ().get(_MARK) == self._mark:
                return [process, *process.children(recursive=True)]
        return []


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
