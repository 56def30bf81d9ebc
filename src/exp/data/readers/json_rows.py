"""JSON and JSONL, told apart by what the file holds."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from exp.data.readers.json_window import JsonWindow
from exp.data.readers.text import check_decoded, lines_of, open_text
from exp.data.rows import BadRow, Row, Written, too_deep
from exp.errors import UserError
from exp.progress import made_progress

_RULE = "The file must hold one list of objects, or one object on each line."
_SPACE, _BETWEEN_ROWS = re.compile(r"\s*"), re.compile(r"[\s,]*")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise BadRow(f"the key {name!r} is there twice. Remove one.")
    return values


_DECODER = json.JSONDecoder(parse_float=Written, object_pairs_hook=_without_repeats)


def json_rows(path: Path, encoding: str | None = None) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        start = file.read(4096).lstrip()
    is_document = start.startswith("[") or re.match(r"\{\s*\n", start)
    return _document_rows(path, encoding) if is_document else _line_rows(path, encoding)


def _line_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    for number, line in lines_of(path, encoding):
        if isinstance(line, BadRow):
            yield Row(f"{path}, line {number}", BadRow(f"{line} {_RULE}"))
        elif line.strip():
            yield Row(f"{path}, line {number}", _decoded(line))


def _decoded(line: str) -> Any:
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError, BadRow) as error:
        return _explained(error)


def _document_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    with open_text(path, encoding) as file:

        def read(characters: int, line: int) -> str:
            made_progress()
            return check_decoded(file.read(characters), path, line, encoding)

        yield from _rows_in(JsonWindow(read, _DECODER), path)


def _rows_in(text: JsonWindow, path: Path) -> Iterator[Row]:
    """Row by row, so that each knows its line. After a syntax error there is no telling where the next begins."""
    text.skip(_SPACE)
    if in_list := text.peek() == "[":
        text.advance()
        text.skip(_SPACE)
    number = 0
    while text.peek() and not (in_list and text.peek() == "]"):
        number += 1
        place = f"{path}, line {text.line} (row {number})"
        try:
            values = text.value()
        except (ValueError, RecursionError, BadRow) as error:
            raise UserError(f"{path}, line {text.line}: {_explained(error)}") from None
        if isinstance(values, BadRow):
            yield Row(place, BadRow(f"{values} {_RULE}"))
            text.skip_value()
        else:
            yield Row(place, values)
        text.skip(_BETWEEN_ROWS)
    if in_list:
        _check_end(text, path)


def _check_end(text: JsonWindow, path: Path) -> None:
    line, is_closed = text.line, text.peek() == "]"
    text.advance()
    text.skip(_SPACE)
    if text.peek() or not is_closed:
        problem = "has more after its list" if is_closed else "ends before its list does"
        raise UserError(f"{path} {problem}, at line {line}. {_RULE}")


def _explained(error: Exception) -> BadRow:
    if isinstance(error, RecursionError):
        return too_deep()
    if isinstance(error, BadRow):
        return error
    return BadRow(f"this is not valid JSON ({getattr(error, 'msg', 'a number is too long')}). {_RULE}")
