"""Numbers as people and models write them."""

import re
from decimal import Decimal

# A minus sign counts only where it can't be a subtraction or a hyphen.
NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212][$€£]?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
    r"(?:[eE][-+]?\d{1,3}(?!\d))?(?:/\d+)?"
)
_CHANGES_THE_VALUE = re.compile(
    r"\b(not|or|minus|negative|than|least|most|half|twice|squared|cubed|root|pi|dozen|hundred|thousand|\w+illion)s?\b"
)
_BESIDE = re.compile(r"^\s*[a-z]\s*=|\\text\b|\\?[$€£%°]|[^\W\d_]{2,}|\b[ai]\b|[\s*{}.,:;'/+]")


def plain(number: str) -> str:
    digits = re.sub("[,$€£]", "", number).replace("\u2212", "-")
    return f"{Decimal(digits):f}" if "e" in digits.lower() and "/" not in digits else digits


def lone_number(text: str) -> str | None:
    """The text's one number, if the rest is only words, units and markup that leave it as it is."""
    numbers, rest = NUMBER.findall(text), NUMBER.sub(" ", text).lower()
    if len(numbers) != 1 or _CHANGES_THE_VALUE.search(rest) or _BESIDE.sub("", rest):
        return None
    return plain(numbers[0])
