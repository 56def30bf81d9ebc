"""Prepared records on disk: written once, and memory-mapped by every rank and job that asks for the same.

A mapped page counts as the process's own from its first use, so one pass over a dataset would add the dataset's size.
Pages are therefore let go of as they are read. The system keeps them in its cache for as long as it has room.
"""

import json
import mmap
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import datasets
import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout

from exp.data.digests import digest
from exp.data.rows import DEEPEST_ROW, LARGEST_ROW, BadRow, Record, Written, too_deep, too_large
from exp.errors import UserError
from exp.progress import made_progress

# What the split needs to know of each record. The hashes are the first 8 bytes of a SHA-256.
INDEX = pa.schema(
    [
        *((name, pa.uint64()) for name in ("group", "prompt", "question", "wording", "content")),
        *((name, pa.int32()) for name in ("tokens", "fewest_tokens", "most_tokens", "number")),
        ("held_out", pa.bool_()),
        ("place", pa.string()),
    ]
)
Cells = dict[str, bytes]
MOST_COLUMNS = 10_000  # every row takes room in each
_SECONDS_BETWEEN_LOOKS = 5
_MOST_HELD = 64 * 2**20  # bytes
_AROUND_A_READ = 2**18  # bytes that the system maps beside those that were asked for

_maps: WeakSet[mmap.mmap] = WeakSet()  # here, since a dataset's transform is copied and pickled
_held = 0


def to_cells(record: Record) -> Cells:
    """Each value as JSON. Arrow's own types would refuse a mixed column, and give one message the keys of another."""
    _check_depth(record)
    try:
        texts = {name: _to_json(value) for name, value in record.items() if value is not None}
        "".join(record).encode()
        if max(map(len, texts.values())) > LARGEST_ROW:
            raise too_large()
        return {name: text.encode() for name, text in texts.items()}
    except UnicodeError:
        raise BadRow("its text has half of a surrogate pair, as a cut emoji leaves. Remove that.") from None
    except TypeError as error:
        raise BadRow(f"{error}. Keep to text, numbers, lists and objects.") from None


def _check_depth(record: Record) -> None:
    level: list[Any] = [record]
    for _ in range(DEEPEST_ROW):
        contents = (value.values() if isinstance(value, dict) else value for value in level)
        inside = (item for items in contents if set(map(type, items)) != {int} for item in items)  # not token by token
        if not (level := [item for item in inside if isinstance(item, dict | list | tuple)]):
            return
    raise too_deep()


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat") or type(value).__name__ in ("Decimal", "UUID"):
        return str(value)
    raise TypeError(f"a {type(value).__name__} can't be stored")


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_plain)


def _to_json(value: Any) -> str:
    return value.text if isinstance(value, Written) else _ENCODER.encode(value)


def _from_cells(text_columns: Sequence[str], batch: Mapping[str, list[str | None]]) -> dict[str, list[Any]]:
    def value(cell: str | None, as_text: bool) -> Any:
        return cell if cell is None or (as_text and _is_number(cell[0])) else json.loads(cell)

    note_read(sum(len(cell) for cells in batch.values() for cell in cells if cell))
    return {name: [value(cell, name in text_columns) for cell in cells] for name, cells in batch.items()}


def read_column(records: datasets.Dataset, name: str) -> list[Any]:
    """`records[name]` would decode every column."""
    return list(records.select_columns(name)[name])


def _is_number(start: str) -> bool:
    return start in "-0123456789"


class Writer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = pa.ipc.new_stream(str(folder / "index.arrow"), INDEX)
        self._part: pa.RecordBatchStreamWriter | None = None
        self._columns: dict[str, None] = {}
        self._starts: dict[str, set[str]] = defaultdict(set)  # the first characters of a column's cells

    def write(self, records: Sequence[Cells], index: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> None:
        """Columns that no earlier record had begin a new file."""
        is_wider = not self._columns.keys() >= set(columns)
        self._columns |= dict.fromkeys(columns)
        if len(self._columns) > MOST_COLUMNS:
            raise UserError(
                f"Up to {index[-1]['place']}, the rows have {len(self._columns):,} different keys, over the limit of "
                f"{MOST_COLUMNS:,} columns. Put keys that differ from row to row inside one column."
            )
        table = pa.table({c: pa.array([r.get(c) for r in records], pa.large_string()) for c in self._columns})
        if self._part is None or is_wider:
            if self._part:
                self._part.close()
            self._part = pa.ipc.new_stream(str(self._folder / f"records-{len(self._columns):06}.arrow"), table.schema)
        self._part.write_table(table)
        self._index.write_table(pa.Table.from_pylist(list(index), INDEX))
        for record in records:
            for name, cell in record.items():
                self._starts[name].add(chr(cell[0]))

    def finish(self, facts: Mapping[str, Any]) -> None:
        for stream in filter(None, (self._part, self._index)):
            stream.close()
        mixed = [name for name, starts in self._starts.items() if '"' in starts and any(map(_is_number, starts))]
        (self._folder / "facts.json").write_text(json.dumps({**facts, "text_columns": mixed}), encoding="utf-8")


@dataclass(frozen=True)
class Prepared:
    records: datasets.Dataset
    index: pa.Table
    facts: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Prepared":
        facts = json.loads((folder / "facts.json").read_bytes())
        parts = [mapped_table(file) for file in sorted(folder.glob("records-*.arrow"))]
        records = datasets.Dataset(pa.concat_tables(parts, promote_options="default"), fingerprint=digest(folder)[:16])
        records.set_transform(partial(_from_cells, facts["text_columns"]))
        return cls(records, mapped_table(folder / "index.arrow"), facts)

    def column(self, name: str) -> np.ndarray:
        return np.asarray(self.index[name].to_numpy())


def prepared(key: str | None, write: Callable[[Writer], None]) -> Prepared:
    """What `write` makes. It is called only if the cache has nothing under `key`, and by one process at a time."""
    if key is None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # a mapped file outlives its name
            write(Writer(Path(scratch)))
            return Prepared.open(Path(scratch))
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "exp" / key
    try:
        if not folder.exists():
            _write_once(folder, write)
        return Prepared.open(folder)
    except (OSError, ValueError) as error:
        advice = "Delete that folder." if folder.exists() else "Set HF_DATASETS_CACHE to a writable folder with room."
        raise UserError(f"The prepared data in {folder} can't be kept or read ({error}). {advice}") from error


def _write_once(folder: Path, write: Callable[[Writer], None]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    unfinished = folder.with_suffix(".partial")
    with _acquired(FileLock(folder.with_suffix(".lock")), unfinished):
        if folder.exists():
            return
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
        try:
            write(Writer(unfinished))
            unfinished.rename(folder)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)


def _acquired(lock: FileLock, unfinished: Path) -> AbstractContextManager[Any]:
    """Waiting for another rank or job is progress for as long as its files grow."""
    written = 0
    while True:
        with suppress(Timeout):
            return lock.acquire(timeout=_SECONDS_BETWEEN_LOOKS)
        with suppress(OSError):  # it has just finished
            if written != (written := sum(file.stat().st_size for file in unfinished.iterdir())):
                made_progress()


def mapped_table(path: Path) -> pa.Table:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _maps.add(memory)
    table = pa.ipc.open_stream(pa.py_buffer(memory)).read_all()
    memory.madvise(mmap.MADV_DONTNEED)
    return table


def note_read(size: int) -> None:
    global _held
    _held += size + _AROUND_A_READ
    if _held > _MOST_HELD:
        _held = 0
        for memory in list(_maps):
            memory.madvise(mmap.MADV_DONTNEED)
