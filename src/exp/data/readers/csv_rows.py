"""CSV and TSV. Every cell stays text."""

import csv
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from exp.data.readers.text import lines_of
from exp.data.rows import LARGEST_ROW, BadRow, LeftOut, Row
from exp.errors import UserError

_DELIMITERS = ",;\t|"
_LINES_SEARCHED = 20
_QUOTING = 'Put quotes around a cell that holds the separator, a quote or a line break, and write a quote in it as "".'


def csv_rows(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_ROW))
    header_line, delimiter = _find_header(path, known_columns)
    lines = _lines(path)
    for number, line in enumerate(itertools.islice(lines, header_line - 1), 1):
        if line.strip(_DELIMITERS + " \n"):
            yield Row(f"{path}, line {number}", LeftOut("lines above the header"))
    header = next(lines, "")
    spaced = 0 < header.count(delimiter) == header.count(f"{delimiter} ")  # then such a space is no part of a cell
    reader = csv.reader(itertools.chain([header], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    rows = _cells(reader, path, header_line)
    names = [_name(cell) for cell in next(rows, (0, []))[1]]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path}, line {header_line}: two columns are named {twice[0]!r}. Rename one.")
    for number, cells in rows:
        if any(map(str.strip, cells)):
            yield Row(f"{path}, line {number}", _values(names, cells))


def _find_header(path: Path, known_columns: Collection[str]) -> tuple[int, str]:
    """The line and delimiter that give the most known names, and then the most cells. A title may come before it."""
    usual = "\t" if ".tsv" in path.name.lower() else ","
    candidates = []
    for number, line in enumerate(itertools.islice(_lines(path), _LINES_SEARCHED), 1):
        for delimiter in usual + _DELIMITERS:
            names = [name for cell in next(csv.reader([line], delimiter=delimiter), []) if (name := _name(cell))]
            candidates.append((sum(name in known_columns for name in names), len(names), number, delimiter))
    named = [candidate for candidate in candidates if candidate[0]]
    filled = [candidate for candidate in candidates if candidate[1]]
    on_one_line = [candidate for candidate in named or filled if candidate[2] == (named or filled)[0][2]]
    return max(on_one_line, key=lambda candidate: candidate[:2], default=(0, 0, 1, usual))[2:]


def _lines(path: Path) -> Iterator[str]:
    for number, line in lines_of(path):
        if isinstance(line, BadRow):
            raise UserError(f"{path}, line {number}: {line}")
        yield line


def _cells(reader: Any, path: Path, first_line: int) -> Iterator[tuple[int, list[str]]]:
    number = first_line
    try:
        for cells in reader:
            yield number, cells
            number = first_line + reader.line_num
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: the row can't be split into cells ({error}). {_QUOTING}") from None


def _name(cell: str) -> str:
    return cell.strip().strip('"').lower()


def _values(names: list[str], cells: list[str]) -> dict[str, str] | BadRow:
    if any(map(str.strip, cells[len(names) :])) or any(names[len(cells) :]):
        return BadRow(f"the row has {len(cells)} cells, and the header {len(names)}. {_QUOTING}")
    if all(_name(cell) == name for name, cell in zip(names, cells, strict=False)):
        return BadRow("the header is repeated here. Remove the line.")
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}
