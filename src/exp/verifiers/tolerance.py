"""A relative tolerance on top of math-verify's absolute one, under which all tiny numbers are equal."""

import re
from collections.abc import Iterator
from typing import Any

import sympy

_PLACES = 6  # math-verify rounds to these
_FLOAT_NOISE = 1e-12
_COARSEST_ROUNDING = 1e-4


def is_relatively_close(answer: Any, gold: Any, written: str) -> bool:
    """Of two parsed answers that math-verify takes for equal. `written` is the text of both."""
    places = [len(digits) for digits in re.findall(r"\.(\d+)", written)]
    given = list(_values(answer))
    for wanted in _values(gold):
        gaps = [gap for value in given if (gap := abs(value - wanted)) <= 10**-_PLACES]
        if gaps and min(gaps) > _allowed(abs(wanted), places):
            return False
    return True


def _allowed(size: Any, places: list[int]) -> Any:
    """A long decimal may be off by less than its last digit: 0.333333 is a third, but 0.5000001 is no half."""
    if not places:
        return size * 1e-40
    last_digit = max((sympy.Rational(99, 10 ** (count + 2)) for count in places if count >= _PLACES), default=0)
    return max(size * _FLOAT_NOISE, min(last_digit, size * _COARSEST_ROUNDING))


def _values(parsed: Any) -> Iterator[Any]:
    """Of each element, bound or side. A formula's is taken at an arbitrary point."""
    if isinstance(parsed, sympy.MatrixBase | list):
        for part in parsed:
            yield from _values(part)
    elif isinstance(parsed, sympy.Expr):
        point = {symbol: sympy.Rational(sum(map(ord, str(symbol))), 137) for symbol in parsed.free_symbols}
        try:
            value = parsed.subs(point).doit().evalf(50, strict=True)
        except (ArithmeticError, TypeError, ValueError, AttributeError):  # no value, or a zero in disguise
            return
        if value.is_number and value.is_finite:
            yield value
    elif isinstance(parsed, sympy.Basic):
        yield from _values(list(parsed.args))
