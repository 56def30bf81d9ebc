"""Find the answer in a reply."""

import re
from typing import Literal

Extraction = Literal["tag", "boxed", "last_number", "regex", "whole"]

# A minus sign counts only where it can't be a subtraction or a hyphen.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:/\d+)?")


def extract(text: str, how: Extraction, pattern: re.Pattern[str] | None = None) -> str | None:
    """The last one, or None."""
    if how == "tag":
        _, opened, answer = text.rpartition("</answer>")[0].rpartition("<answer>")
        found = answer if opened else None
    elif how == "boxed":
        found = _last_boxed(text)
    elif how == "whole":
        found = text
    else:
        last = [None, *(pattern or _NUMBER).finditer(text)][-1]
        found = last and last[last.lastindex or 0]
        found = found.replace(",", "") if found and how == "last_number" else found
    return None if found is None else found.strip()


def _last_boxed(text: str) -> str | None:
    _, opened, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", rest if opened else ""):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return rest[: brace.start()]
    return None
