"""Whether an answer equals the right one, as maths or else as text."""

import re

from math_verify import LatexExtractionConfig, parse, verify

from exp.verifiers.numbers import NUMBER, lone_number

_WORD = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{3,}")  # math-verify reads one as a product, so that "abc" is "cab"
_CODE = re.compile(r"0\d+|\d+(-\d+){2,}|\d+(/\d+){2,}|\d+(:\d\d)+")  # dates, times and codes only look like maths
_FRACTION = re.compile(r"\$?-?\\[dt]?frac\{?\d+\}?\{?\d+\}?\$?")


def is_same(answer: str, gold: str, as_text: bool = False) -> bool:
    if _as_text(answer) == _as_text(gold):
        return True
    if as_text or _CODE.fullmatch(gold) or not _is_balanced(answer):
        return False
    if NUMBER.fullmatch(gold) and "/" not in gold:
        return _is_that_number(answer, str(lone_number(gold)))
    if _WORD.search(gold) and "\\" not in gold:
        number = lone_number(gold)  # beside its unit
        return bool(number and NUMBER.fullmatch(answer)) and _is_that_number(answer, str(number))
    return not re.search(r"\\text\{[^}]*\d", answer) and _verify(answer, gold)


def _is_that_number(answer: str, gold: str) -> bool:
    """The answer must be worked out: copying the question's sum, or offering several numbers, is none."""
    number = answer if _FRACTION.fullmatch(answer) else lone_number(answer)
    if number is None or (re.search("/|frac", number) and float(gold).is_integer()):
        return False
    return _verify(number, gold) or ("%" in answer and _verify(rf"\frac{{{number}}}{{100}}", gold))


def _verify(answer: str, gold: str) -> bool:
    return bool(verify(_parsed(gold), _parsed(answer), float_rounding=12, timeout_seconds=None))


def _as_text(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")


def _is_balanced(text: str) -> bool:
    depth = 0
    for brace in re.findall(r"(?<!\\)[{}]", text):
        if (depth := depth + (1 if brace == "{" else -1)) < 0:
            return False
    return depth == 0


def _parsed(text: str) -> object:
    """All of the text as one expression. Left to search, math-verify would pick the last of several guesses."""
    config = LatexExtractionConfig(boxed_match_priority=0)
    return parse(rf"\boxed{{{text.strip().strip('$')}}}", [config], "no_fallback", "first_match", parsing_timeout=None)
