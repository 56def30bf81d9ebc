"""JSON files that a crash can't leave half-written, and JSONL files that can be rewound."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def write_json(path: Path, value: Row) -> None:
    write_atomically(path, _encode(value, indent=2))


def read_json(path: Path) -> Row:
    """The file's object, or an empty one if the file is not there yet."""
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    write_atomically(path, "".join(map(_encode, rows)))


def append_rows(path: Path, rows: Iterable[Row]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(map(_encode, rows))


def read_rows(path: Path) -> Iterator[Row]:
    """The file's rows, except a last line that its writer didn't finish."""
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def _encode(value: Row, indent: int | None = None) -> str:
    return json.dumps(_finite(value), indent=indent) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN, and strict readers refuse Python's."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
