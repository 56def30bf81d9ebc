"""Read what a reward hands back, and refuse what would be read as something that it didn't mean."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from exp.errors import UserError

LARGEST_SCORE = 1e17  # a batch's squares must add up in float32, or all its advantages would be 0
_RULE = "It must return a list with one number, or None, for each completion."


class Pooled(float):
    """A share of one reply's items, for `log_extra`. Over several replies, each item counts once, not each reply."""

    count: int

    @classmethod
    def of(cls, outcomes: Sequence[bool]) -> "Pooled | None":
        if not outcomes:
            return None
        share = cls(sum(outcomes) / len(outcomes))
        share.count = len(outcomes)
        return share


def why_not_a_column(values: Any) -> str | None:
    """These can be iterated, but not for one value for each completion, in order."""
    if isinstance(values, Mapping | Set | str | bytes | bytearray | memoryview) or hasattr(values, "columns"):
        return f"a {type(values).__name__}, {values!r:.60}"
    labels = list(values.index) if hasattr(values, "iloc") else []
    if labels != (places := list(range(len(labels)))) and set(labels) == set(places):
        return f"a Series with its index out of order, {labels!r:.40} (use .sort_index() or .tolist())"
    return None


def numbers_in(values: Any, expected: int, setting: str) -> list[float | None]:
    if problem := why_not_a_column(values):
        raise UserError(f"{setting} returned {problem}. {_RULE}")
    try:
        numbers = [_number(value) for value in values]
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise UserError(f"{setting} returned {values!r:.80}. {_RULE}") from None
    if len(numbers) != expected:
        raise UserError(f"{setting} returned {len(numbers)} values for {expected} completions. {_RULE}")
    if any(map(math.isinf, numbers)):
        raise UserError(f"{setting} returned infinity. Return a finite number, or None to skip a sample.")
    return [None if math.isnan(number) else number for number in numbers]


def _number(value: Any) -> float:
    if value is None:
        return math.nan
    if isinstance(getattr(value, "dtype", None), np.dtype) and np.iscomplexobj(value):
        raise TypeError  # NumPy would drop the imaginary part
    return float(value + 0)  # + 0 refuses text
