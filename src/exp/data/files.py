"""`dataset=file`: prompts from JSON, JSONL, or a folder written by `save_to_disk`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict, load_from_disk

from exp.config.schema import ExistingPath
from exp.data.records import prompt_records
from exp.errors import UserError

_READABLE = "a .json or .jsonl file, or a folder written by save_to_disk"


def load_file(path: ExistingPath, split: str = "train") -> Dataset:
    """`split` picks one from a saved folder that has several."""
    if path.is_dir():
        return prompt_records(_saved_rows(path, split))
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson"):
        raise UserError(f"dataset.path={path}: give {_READABLE}.")
    return prompt_records(_json_rows(path))


def _saved_rows(path: Path, split: str) -> Iterator[tuple[str, Any]]:
    try:
        saved = load_from_disk(str(path))
    except FileNotFoundError:
        raise UserError(f"dataset.path={path}: give {_READABLE}.") from None
    if isinstance(saved, DatasetDict):
        if split not in saved:
            raise UserError(f"{path} has no split {split!r}. Set dataset.split to one of: {', '.join(saved)}.")
        saved = saved[split]
    return ((f"{path}, row {number}", row) for number, row in enumerate(saved, 1))


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    text = _read_text(path)
    if text.lstrip().startswith("["):
        rows = _decode(text, path, first_line=1)
        return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    # Not splitlines(), which also splits at separators that JSON allows inside a string.
    lines = enumerate(text.split("\n"), 1)
    return ((f"{path}, line {number}", _decode(line, path, number)) for number, line in lines if line.strip())


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UserError(f"dataset.path={path} can't be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line} is not valid {error.encoding}. Save the file as UTF-8.") from None


def _decode(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1} is not valid JSON ({error.msg}). "
            "The file must hold one list of objects, or one object on each line."
        ) from None
