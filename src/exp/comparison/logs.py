"""A run's JSONL file as a list of rows that stay on disk, since a report may cover many runs with long logs."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from exp.runs.files import Row, read_rows


class Log(Sequence[Row]):
    """Rows that a running job adds later are left out, so that every pass sees the same."""

    def __init__(self, path: Path, check: Callable[[Row], None], where: Row | None = None) -> None:
        """`where` has the values that a row must have to count."""
        self._path, self._where, self._length = path, where or {}, 0
        self._first: Row = {}
        for row in self._rows():
            check(row)
            self._first, self._length = self._first or row, self._length + 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Row]:
        return islice(self._rows(), self._length)

    def _rows(self) -> Iterator[Row]:
        rows = read_rows(self._path)
        return (row for row in rows if self._where.items() <= row.items()) if self._where else rows

    def __getitem__(self, index: Any) -> Any:
        return self._first if index == 0 and self._length else list(self)[index]
