"""Long work outside the trainer, done in pieces that a resumed run doesn't repeat."""

import time
from collections.abc import Callable
from pathlib import Path

from accelerate.utils import gather_object

from exp.errors import UserError
from exp.evaluation.task import Task
from exp.runs.files import Row, append_rows, read_rows, write_rows

_SECONDS_BETWEEN_LINES = 20


def in_pieces(task: Task, file: Path, count: int, make: Callable[[int], list[Row]], label: str) -> list[Row]:
    """The rows of all pieces. Called on every rank, and `make` must give each of them the same."""
    job, data = task.job, task.splits.whole_fingerprint
    saved = gather_object([_saved(file)] if job.is_main else [])[0]
    if any(line["data"] != data for line in saved):
        raise UserError("The dataset's rows have changed since this run began. Restore them, or give another run_dir.")
    pieces, said = [line["rows"] for line in saved], time.monotonic()
    for number in range(len(pieces), count):
        if any(gather_object([bool(job.stop.received)])):
            raise KeyboardInterrupt
        pieces.append(make(number))
        if job.is_main:
            append_rows(file, [{"data": data, "rows": pieces[-1]}], durably=True)
        if time.monotonic() - said > _SECONDS_BETWEEN_LINES:
            job.say([("", f"{label}: {(number + 1) / count:.0%}")])
            said = time.monotonic()
    return [row for piece in pieces for row in piece]


def _saved(file: Path) -> list[Row]:
    lines = list(read_rows(file))
    file.parent.mkdir(parents=True, exist_ok=True)
    write_rows(file, lines)  # without a line that a kill cut short
    return lines
