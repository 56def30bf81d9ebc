"""Long work outside the trainer, done in pieces that a resumed run doesn't repeat."""

import time
from collections.abc import Callable
from pathlib import Path

from accelerate.utils import gather_object

from exp.algos.base import Job
from exp.runs.files import Row, append_rows, read_rows, write_rows

_SECONDS_BETWEEN_LINES = 20


def in_pieces(job: Job, file: Path, count: int, make: Callable[[int], list[Row]], label: str) -> list[Row]:
    """The rows of all pieces. Called on every rank, and `make` must give each of them the same."""
    pieces = gather_object([_saved(file)] if job.is_main else [])[0]
    said = time.monotonic()
    for number in range(len(pieces), count):
        if any(gather_object([bool(job.stop.received)])):
            raise KeyboardInterrupt
        pieces.append(make(number))
        if job.is_main:
            append_rows(file, [{"rows": pieces[-1]}], durably=True)
        if time.monotonic() - said > _SECONDS_BETWEEN_LINES:
            job.say([("", f"{label}: {(number + 1) / count:.0%}")])
            said = time.monotonic()
    return [row for piece in pieces for row in piece]


def _saved(file: Path) -> list[list[Row]]:
    lines = list(read_rows(file))
    file.parent.mkdir(parents=True, exist_ok=True)
    write_rows(file, lines)  # without a line that a kill cut short
    return [line["rows"] for line in lines]
