"""Whether an answer equals the right one, as maths or else as text."""

import re

from math_verify import LatexExtractionConfig, parse, verify

_WORD = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{2,}")  # math-verify reads one as a product, so that "abc" is "cab"
_QUANTITY = re.compile(
    r"[$€£]?\s*(-?[$€£]?(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+)?)(?:\s+(?!hundred|thousand|[mbtr]+illion)[a-z]{3,})?\.?"
)


def is_same(answer: str, gold: str) -> bool:
    if _as_text(answer) == _as_text(gold):
        return True
    if _WORD.search(gold) and not re.search(r"[\d\\]", gold):
        return False
    return bool(verify(_parsed(gold), _parsed(answer), timeout_seconds=None))


def _as_text(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")


def _parsed(text: str) -> object:
    """All of the text as one expression. Left to search, math-verify would pick the last of several guesses."""
    if quantity := _QUANTITY.fullmatch(text.strip()):
        text = re.sub("[,$€£]", "", quantity[1])
    config = LatexExtractionConfig(boxed_match_priority=0)
    return parse(rf"\boxed{{{text.strip().strip('$')}}}", [config], "no_fallback", "first_match", parsing_timeout=None)
