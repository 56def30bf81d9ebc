"""A run's JSONL file as a list of rows that stay on disk, since a report may cover many runs with long logs."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from exp.runs.files import Row, read_rows


class Log(Sequence[Row]):
    """Rows that a running job adds later are left out, so that every pass sees the same."""

    def __init__(self, path: Path, check: Callable[[Row], None]) -> None:
        self._path, self._length = path, 0
        self._first: Row = {}
        for row in read_rows(path):
            check(row)
            self._first, self._length = self._first or row, self._length + 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Row]:
        return islice(read_rows(self._path), self._length)

    def __getitem__(self, index: Any) -> Any:
        return self._first if index == 0 and self._length else list(self)[index]
