"""JSON and JSONL, told apart by what the file holds."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from exp.data.readers.text import check_decoded, lines_of, open_text
from exp.data.rows import LARGEST_ROW, BadRow, Row, Written, too_deep, too_large
from exp.errors import UserError

_RULE = "The file must hold one list of objects, or one object on each line."
_SPACE, _BETWEEN_ROWS = re.compile(r"\s*"), re.compile(r"[\s,]*")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise BadRow(f"the key {max(values, key=names.count)!r} is there twice. Remove one.")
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
    """Row by row, so that each knows its line. After a syntax error there is no telling where the next begins."""
    with open_text(path, encoding) as file:
        text = check_decoded(file.read(), path, 1, encoding)
    position, line, counted = _after(_SPACE, text, 0), 1, 0
    in_list = text[position] == "["
    position, number = _after(_SPACE, text, position + in_list), 0
    while position < len(text) and not (in_list and text[position] == "]"):
        line, counted, number = line + text.count("\n", counted, position), position, number + 1
        try:
            values, end = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError, BadRow) as error:
            raise UserError(f"{path}, line {getattr(error, 'lineno', line)}: {_explained(error)}") from None
        fits = end - position <= LARGEST_ROW
        yield Row(f"{path}, line {line} (row {number})", values if fits else BadRow(f"{too_large()} {_RULE}"))
        position = _after(_BETWEEN_ROWS, text, end)
    if in_list and (rest := text[position:].strip()) != "]":
        problem = "has more after its list" if rest else "ends before its list does"
        raise UserError(f"{path} {problem}, at line {line + text.count(chr(10), counted, position)}. {_RULE}")


def _after(gap: re.Pattern[str], text: str, position: int) -> int:
    match = gap.match(text, position)
    return match.end() if match else position


def _explained(error: Exception) -> BadRow:
    if isinstance(error, RecursionError):
        return too_deep()
    if isinstance(error, BadRow):
        return error
    return BadRow(f"this is not valid JSON ({getattr(error, 'msg', 'a number is too long')}). {_RULE}")
