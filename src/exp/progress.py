"""When this process last got on with its work. Long work says so as it goes, or it would be taken for a hang."""

import time

_latest = time.monotonic()


def made_progress() -> None:
    global _latest
    _latest = time.monotonic()


def seconds_without_progress() -> float:
    return time.monotonic() - _latest
