"""Where this process's time goes. Every second counts toward exactly one phase."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Phase = Literal["loading", "sampling", "rewards", "updating", "evaluating", "saving", "other"]


class Clock:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._seconds: Counter[str] = Counter()
        self._phase: Phase = "loading"
        self._since = time.monotonic()

    def enter(self, phase: Phase) -> None:
        now = time.monotonic()
        self._seconds.update({self._phase: now - self._since})
        self._phase, self._since = phase, now

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        outer = self._phase
        self.enter(phase)
        try:
            yield
        finally:
            self.enter(outer)

    def seconds(self) -> Counter[str]:
        self.enter(self._phase)
        return self._seconds.copy()


clock = Clock()
