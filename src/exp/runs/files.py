"""JSON files that a crash can't leave half-written, and JSONL files that a full disk can't leave with half a line."""

import bisect
import errno
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError

from exp.config.redaction import redact
from exp.errors import SaveError, UserError, first_line
from exp.progress import made_progress

Row = dict[str, Any]

_LAST_ROWS = 2**16  # bytes; usually room for two rows of metrics
_CHUNK = 2**20
_ROWS_AT_ONCE = 256


class DamagedFile(UserError, ValueError):
    """A file of a run no longer holds what was written to it."""

    @classmethod
    def of(cls, path: Path, problem: str) -> "DamagedFile":
        return cls(f"{path} is damaged: {problem}. Restore it from a copy, or start anew in another run_dir.")


class NoRoom(UserError, OSError):
    """The disk or the user's quota is full."""

    def __str__(self) -> str:
        return f"{self.filename} can't be written ({self.strerror}). Make room on its disk, and try again."


def write_atomically(path: Path, text: str) -> None:
    write_chunks(path, [redact(text).encode()])


def write_chunks(path: Path, chunks: Iterable[bytes]) -> None:
    """The file is replaced only once all of them are on disk."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with _naming(path), draft.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def open_weights_to_readers(folder: Path) -> None:
    """safetensors writes files that only their owner can read. The folder's own mode shows what the umask gives."""
    for file in (file for file in folder.rglob("*.safetensors") if file.stat().st_nlink == 1):  # not another's too
        with suppress(OSError):  # some file systems have no modes
            file.chmod(folder.stat().st_mode & 0o666)


def write_json(path: Path, value: Row) -> None:
    write_chunks(path, [encode(value, indent=2)])


def read_json(path: Path) -> Row:
    """The file's object, or an empty one if the file is not there yet."""
    if not path.exists():
        return {}
    if (value := decode(content := path.read_bytes())) is None:
        raise DamagedFile.of(path, "it is not a JSON object" if content else "it is empty")
    return value


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    write_chunks(path, encode_rows(rows))


def append_rows(path: Path, rows: Iterable[Row], durably: bool = False) -> None:
    append_bytes(path, b"".join(encode_rows(rows)), durably)


def append_bytes(path: Path, content: bytes, durably: bool = False) -> None:
    """All of them or none, since half a line would spoil the next one too."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with _naming(path), path.open("ab") as file:
            file.write(content)
            if durably:
                file.flush()
                os.fsync(file.fileno())
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise


def read_lines(path: Path) -> Iterator[bytes]:
    """The file's lines, except a last one that its writer didn't finish."""
    if path.is_file():
        with path.open("rb") as file:
            for line in file:
                made_progress()
                if line.endswith(b"\n"):
                    yield line


def read_rows(path: Path) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path), 1):
        if (row := decode(line)) is None:
            raise DamagedFile(f"Line {number} of {path} is damaged. Delete that line, or restore the file from a copy.")
        yield row


def lines_from(path: Path, step: int) -> Iterator[bytes]:
    """A log's lines from the first row of `step` or later, which bisection finds since the rows are in order."""
    if not path.is_file():
        return
    with path.open("rb") as file:

        def lines_after(position: int) -> Iterator[bytes]:
            if file.seek(max(0, position - 1)) or position:
                file.readline()
            return (line for line in file if line.endswith(b"\n"))

        def step_after(position: int) -> int:
            steps = (row.get("step") for row in map(decode, lines_after(position)) if row)
            return next((number for number in steps if isinstance(number, int)), step)

        yield from lines_after(bisect.bisect_left(range(file.seek(0, os.SEEK_END)), step, key=step_after))


def rows_from(path: Path, step: int) -> Iterator[Row]:
    """The rows of `lines_from`, without any that are damaged."""
    return (row for row in map(decode, lines_from(path, step)) if row and isinstance(row.get("step"), int))


def last_row(path: Path) -> Row:
    """The last row that can be read, or an empty one, without reading the rest."""
    if not path.is_file():
        return {}
    with path.open("rb") as file:
        start, window = file.seek(0, os.SEEK_END), _LAST_ROWS
        while start:
            start = file.seek(max(0, start - window))
            lines = file.read().split(b"\n")[1 if start else 0 : -1]
            for line in reversed(lines):
                if (row := decode(line)) is not None:
                    return row
            window *= 2
    return {}


def move_file(source: Path, target: Path) -> None:
    """To another disk too, where the target appears only once it is whole."""
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        write_chunks(target, read_chunks(source))
        source.unlink()


def read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        for chunk in iter(partial(file.read, _CHUNK), b""):
            made_progress()
            yield chunk


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems can't be asked about a folder
            raise
    finally:
        os.close(descriptor)
    made_progress()


@contextmanager
def needing_room(what: object) -> Iterator[None]:
    """Around writes that the run can't go on without."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        advice = "If the disk or your quota is full, make room and resume."
        raise SaveError(f"{what} could not be written ({reason}). {advice}") from error


def encode(value: Any, indent: int | None = None) -> bytes:
    return encode_verbatim(redact(value), indent)


def encode_rows(rows: Iterable[Row]) -> Iterator[bytes]:
    """Looking the secrets up takes longer than encoding a row, so it is done once for many."""
    rows = iter(rows)
    while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        yield from map(encode_verbatim, redact(some))


def encode_verbatim(value: Row, indent: int | None = None) -> bytes:
    """Encode without hiding secrets, so never for writing."""
    return (json.dumps(_finite(value), indent=indent) + "\n").encode()


def checksum_of(value: Row) -> str:
    return xxhash.xxh3_64_hexdigest(encode_verbatim(value))


def decode(content: bytes) -> Row | None:
    """None if it is not a JSON object."""
    try:
        value = json.loads(content.decode())
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """The system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise NoRoom(error.errno, error.strerror, str(path)) from error
        raise


def _finite(value: Any) -> Any:
    """JSON has no NaN, and strict readers refuse Python's."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
