"""Find the answer in a reply."""

import re
from typing import Literal

from exp.verifiers.numbers import NUMBER, plain

Extraction = Literal["tag", "boxed", "last_number", "regex", "whole"]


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
        last = [None, *(pattern or NUMBER).finditer(text)][-1]
        found = last and last[min(1, last.re.groups)]
        found = plain(found) if found and how == "last_number" else found
    return None if found is None else found.strip()


def _last_boxed(text: str) -> str | None:
    _, opened, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", rest if opened else ""):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return rest[: brace.start()]
    return None
