"""Write a run's metrics and samples, to JSONL and to TensorBoard."""

import itertools
import json
import os
import textwrap
from collections.abc import Mapping, Sequence

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import SummaryWriter

from exp.runs.files import Row, append_rows
from exp.runs.folder import RunFolder
from exp.runs.rewind import rewind

_SAMPLES_IN_TENSORBOARD = 4
_RECORD_FRAME = 16  # bytes around each event in a file: its length and two checksums


class Recorder:
    """Used by rank 0 alone. Opening it drops whatever an earlier attempt logged after `from_step`."""

    def __init__(self, folder: RunFolder, from_step: int = 0) -> None:
        rewind(folder, from_step)
        _rewind_board(folder, from_step)
        self._folder = folder
        self._board = SummaryWriter(str(folder.tensorboard), purge_step=from_step + 1 if from_step else 0)

    def metrics(self, step: int, values: Mapping[str, float | None]) -> None:
        append_rows(self._folder.metrics, [{"step": step, **values}])
        self.plot(step, values)

    def plot(self, step: int, values: Mapping[str, float | None]) -> None:
        for name, value in values.items():
            if value is not None:
                self._board.add_scalar(name, value, step)
        self._board.flush()

    def samples(self, step: int, rows: Sequence[Row]) -> None:
        append_rows(self._folder.samples, ({"step": step, **row} for row in rows))
        shown = rows[:: max(1, len(rows) // _SAMPLES_IN_TENSORBOARD)]
        self._board.add_text("samples", "\n\n---\n\n".join(map(_as_code_block, shown)), step)
        self._board.flush()

    def close(self) -> None:
        self._board.close()


def _rewind_board(folder: RunFolder, step: int) -> None:
    """`purge_step` tells a TensorBoard that is running. Other readers ignore it, so the files are cut too."""
    keeps_evaluation = folder.evaluation_file(f"step-{step}").exists()  # as opposed to the one after training

    def stands(event: Event) -> bool:
        is_evaluation = any(value.tag.startswith("eval/") for value in event.summary.value)
        return event.step < step or (event.step == step > 0 and (keeps_evaluation or not is_evaluation))

    for file in folder.tensorboard.glob("events.out.tfevents.*"):
        records = RawEventFileLoader(str(file)).Load()
        standing = itertools.takewhile(lambda record: stands(Event.FromString(record)), records)
        if size := sum(len(record) + _RECORD_FRAME for record in standing):
            os.truncate(file, size)
        else:
            file.unlink()


def _as_code_block(row: Row) -> str:
    """TensorBoard renders Markdown, which no text can break out of once every line is indented."""
    text = f"prompt: {row['prompt']}\ncompletion: {row['completion']}\nrewards: {json.dumps(row['rewards'])}"
    return textwrap.indent("\n".join(text.splitlines()), "    ", lambda _: True)
