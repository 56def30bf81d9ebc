"""JSON files that a crash can't leave half-written, and JSONL files that can be rewound."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_LONGEST_ROWS = 2**16  # bytes; room for two rows of metrics


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Row) -> None:
    write_atomically(path, _encode(value, indent=2))


def read_json(path: Path) -> Row:
    """The file's object, or an empty one if the file is not there yet."""
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    write_atomically(path, "".join(map(_encode, rows)))


def append_rows(path: Path, rows: Iterable[Row], durably: bool = False) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(map(_encode, rows))
        if durably:
            file.flush()
            os.fsync(file.fileno())


def read_rows(path: Path) -> Iterator[Row]:
    """The file's rows, except a last line that its writer didn't finish."""
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def last_row(path: Path) -> Row:
    """The same as the last of `read_rows`, or an empty one, without reading the rest."""
    if not path.exists():
        return {}
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LONGEST_ROWS))
        lines = file.read().rsplit(b"\n", 2)
    return json.loads(lines[-2]) if len(lines) > 1 else {}


def _encode(value: Row, indent: int | None = None) -> str:
    return json.dumps(_finite(value), indent=indent) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN, and strict readers refuse Python's."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
