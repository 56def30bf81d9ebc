"""What a real run needs and a dry run can do without: a model's weights and tokenizer, and vLLM."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Lack:
    what: str
    unchecked: str  # for want of it
    model: str | None = None  # the path of the one that lacks it


_lacks: ContextVar[list[Lack] | None] = ContextVar("lacks", default=None)


@contextmanager
def noting_lacks() -> Iterator[list[Lack]]:
    lacks: list[Lack] = []
    token = _lacks.set(lacks)
    try:
        yield lacks
    finally:
        _lacks.reset(token)


def can_do_without(lack: Lack) -> bool:
    """True only in a dry run, which takes note of it."""
    if (lacks := _lacks.get()) is not None and lack not in lacks:
        lacks.append(lack)
    return lacks is not None


def lacks_files(*models: str) -> bool:
    return any(lack.model in models for lack in _lacks.get() or ())
