"""A judge's settings, and which of them go together."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from exp.errors import UserError

_FILE_NAME = re.compile(r"([/~].*|\S+)\.(txt|md)")
_FOR_A_SERVER = ("served_model", "key_variable", "tokenizer", "request")


def _text_or_file(rubric: str) -> str:
    if not rubric.strip():
        raise ValueError("should say what makes a reply good")
    if _FILE_NAME.fullmatch(rubric):
        if not (path := Path(rubric).expanduser().resolve()).is_file():
            raise ValueError(f"there is no file {path}")
        return str(path)
    if re.fullmatch(r"\S+\.\w+", rubric):
        raise ValueError("a rubric's file should end in .txt or .md")
    return rubric


def _as_words(values: Any) -> Any:
    """YAML reads yes and no as booleans."""
    if not isinstance(values, list | tuple):
        return values
    return [("yes" if value else "no") if isinstance(value, bool) else str(value).strip() for value in values]


def _distinct(verdicts: tuple[str, ...]) -> tuple[str, ...]:
    if len({verdict.lower() for verdict in verdicts}) < max(2, len(verdicts)):
        raise ValueError("should be two or more different verdicts, from the worst to the best, such as [no,yes]")
    if not all(re.fullmatch(r"[\w+-]([\w .+-]*[\w+-])?", verdict) for verdict in verdicts):
        raise ValueError("should be numbers or words")
    return verdicts


Rubric = Annotated[str, AfterValidator(_text_or_file)]
Verdicts = Annotated[tuple[str, ...], BeforeValidator(_as_words), AfterValidator(_distinct)]


def read_rubric(rubric: str, setting: str) -> str:
    if not _FILE_NAME.fullmatch(rubric):
        return rubric.strip()
    try:
        text = Path(rubric).read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"{setting}.rubric={rubric} can't be read: {getattr(error, 'strerror', 'not UTF-8')}."
        ) from None
    if not text:
        raise UserError(f"{setting}.rubric={rubric} is empty. Say in it what makes a reply good.")
    return text


def check_together(setting: str, given: Mapping[str, Any]) -> None:
    path, url, probabilities = given["path"], given["url"], given["probabilities"]
    problems = {
        f" needs a model. Set {setting}.path to a local one, or {setting}.url to a server.": not (path or url),
        f" has both a path and a url. Remove one; a server's model is named by {setting}.served_model.": path and url,
        **{
            f".{name} is for a server. Remove it, or set {setting}.url.": path and given[name] for name in _FOR_A_SERVER
        },
        f".probabilities needs a local judge. Remove it, or set {setting}.path.": probabilities and url,
        ".probabilities grades one reply at a time. Remove it, or mode=rank.": probabilities
        and given["mode"] == "rank",
        f".max_new_tokens=0 leaves no verdict. Raise it, or set {setting}.probabilities=true.": not (
            given["max_new_tokens"] or probabilities
        ),
    }
    if problem := next((text for text, applies in problems.items() if applies), None):
        raise UserError(setting + problem)
