"""Write a run's metrics and samples, to JSONL and to TensorBoard. A tracker gets them from the JSONL.

A resumed run's logs and evaluations are first taken back to the step that it goes on from.
"""

import io
import json
import os
import socket
import textwrap
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from exp.config.redaction import redact
from exp.config.schema import TrackerConfig
from exp.progress import made_progress
from exp.runs.files import (
    Row,
    append_bytes,
    append_rows,
    decode,
    encode,
    encode_rows,
    last_row,
    read_lines,
    write_chunks,
    write_json,
)
from exp.runs.folder import RunFolder
from exp.runs.sampled import shown_samples
from exp.runs.stop import Ending
from exp.runs.trackers.sender import Sender

_RECORD_FRAME = 16  # bytes around each event in a file: its length and two checksums
_MOST_BYTES = 2**26  # that wait for one file


class Backlog:
    """So that a full disk ends no run, failed writes wait in memory, and are retried in order with every later one."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._waiting: dict[Path, deque[tuple[Callable[[], None], int]]] = defaultdict(deque)
        self._said: set[str] = set()

    def append(self, file: Path, content: bytes) -> None:
        self.write(file, partial(append_bytes, file, content), len(content))

    def write(self, file: Path, action: Callable[[], None], size: int = 0) -> None:
        """`action` must be safe to repeat after it has failed, and `size` is the memory that it holds."""
        self.retry()
        if self._waiting[file] and size + sum(held for _, held in self._waiting[file]) > _MOST_BYTES:
            self._say_once(f"{file} still can't be written, so it will lack what is logged until there is room")
            return
        self._waiting[file].append((action, size))
        self.retry()

    def retry(self) -> None:
        for file, actions in self._waiting.items():
            try:
                while actions:
                    actions[0][0]()
                    actions.popleft()
            except OSError as error:
                outlook = "The run goes on, and catches up once there is room"
                self._say_once(f"{file} can't be written ({error.strerror}). {outlook}.")

    def close(self) -> None:
        self.retry()
        for file in (file for file, actions in self._waiting.items() if actions):
            self._say_once(f"{file} lacks its latest entries, which could not be written")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._warn(text)


class Recorder:
    """Used by rank 0 alone. Opening it drops whatever an earlier attempt logged after `from_step`."""

    def __init__(
        self,
        folder: RunFolder,
        from_step: int = 0,
        warn: Callable[[str], None] = print,
        tracker: TrackerConfig | None = None,
    ) -> None:
        rewind(folder, from_step, warn)
        _rewind_board(folder, from_step)
        self._folder, self.backlog = folder, Backlog(warn)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # TensorBoard reads the files in the order of their names
        self._board = folder.tensorboard / f"events.out.tfevents.{seconds}.{socket.gethostname()}.{nanoseconds:09}"
        self.backlog.write(self._board, lambda: folder.tensorboard.mkdir(exist_ok=True))
        restart = Event(step=from_step + 1 if from_step else 0, session_log=SessionLog(status=SessionLog.START))
        self._add_events([Event(file_version="brain.Event:2"), restart])
        self._sender = Sender(folder, tracker, warn) if tracker and tracker.name else None

    def metrics(self, step: int, values: Mapping[str, float | None]) -> None:
        self.backlog.append(self._folder.metrics, encode({"step": step, **values}))
        self.plot(step, values)

    def evaluation(self, step: int, values: Mapping[str, float | None]) -> None:
        """The first or the last, which joins its step's row if there is one."""
        self.backlog.write(self._folder.metrics, partial(add_to_last_row, self._folder, step, values))
        self.plot(step, values)

    def commit(self, step: int, values: Mapping[str, float | None]) -> None:
        """Metrics whose row says that the step is done, and which therefore wait for its samples."""
        row = encode({"step": step, **values})
        self.backlog.write(self._folder.samples, partial(append_bytes, self._folder.metrics, row), len(row))
        self.plot(step, values)

    def plot(self, step: int, values: Mapping[str, float | None]) -> None:
        known = (summary.scalar(name, value) for name, value in values.items() if value is not None)
        self._add_events(Event(step=step, summary=scalar) for scalar in known)
        if self._sender:
            self._sender.check()

    def samples(self, step: int, rows: Sequence[Row]) -> None:
        self.backlog.append(self._folder.samples, b"".join(encode_rows({"step": step, **row} for row in rows)))
        text = summary.text("samples", redact("\n\n---\n\n".join(map(_as_code_block, shown_samples(rows)))))
        self._add_events([Event(step=step, summary=text)])

    def close(self, ending: Ending | None = None) -> None:
        """Without `ending`, a tracker goes by what the folder shows."""
        self.backlog.close()
        if self._sender:
            self._sender.close(ending)

    def _add_events(self, events: Iterable[Event]) -> None:
        """Not through SummaryWriter, whose thread dies of a full disk, and leaves half a record."""
        records = io.BytesIO()
        for event in events:
            event.wall_time = time.time()
            RecordWriter(records).write(event.SerializeToString())
        self.backlog.append(self._board, records.getvalue())


def _rewind_board(folder: RunFolder, step: int) -> None:
    """An event of a restart tells a TensorBoard that is running. Other readers ignore it, so the files are cut too."""
    keeps_evaluation = folder.evaluation_file(f"step-{step}").exists()  # as opposed to the one after training

    def stands(event: Event) -> bool:
        is_evaluation = any(value.tag.startswith("eval/") for value in event.summary.value)
        return event.step < step or (event.step == step > 0 and (keeps_evaluation or not is_evaluation))

    for file in folder.tensorboard.glob("events.out.tfevents.*"):
        size = 0
        for record in RawEventFileLoader(str(file)).Load():
            if not stands(Event.FromString(record)):
                break
            size += len(record) + _RECORD_FRAME
            made_progress()
        if size:
            os.truncate(file, size)
        else:
            file.unlink()


def _as_code_block(row: Row) -> str:
    """TensorBoard renders Markdown, which no text can break out of once every line is indented."""
    text = f"prompt: {row['prompt']}\ncompletion: {row['completion']}\nrewards: {json.dumps(row['rewards'])}"
    return textwrap.indent("\n".join(text.splitlines()), "    ", lambda _: True)


def rewind(folder: RunFolder, step: int, warn: Callable[[str], None] = print) -> None:
    folder.forget_finished()
    for file in (folder.metrics, folder.samples):
        if damaged := _cut_after(file, step or -1):  # a new start evaluates step 0 again
            aside = folder.logs / f"damaged-{file.name}"
            _move_damaged_lines(file, aside)
            warn(f"line {damaged} of {folder}/{file.name} is damaged; such lines are moved to logs/{aside.name}")
    evaluation = folder.read_evaluation()
    for file in folder.path.glob("evals/**/step-*.jsonl"):
        number = file.stem.removeprefix("step-")
        if number.isdigit() and int(number) > step and number not in evaluation.get("earlier", {}):
            file.unlink()
    stale = ("after", "best", "front") if step else ("before", "after", "best", "front")
    if evaluation.keys() & stale:
        write_json(folder.evaluation_summary, {k: v for k, v in evaluation.items() if k not in stale})
    for label in stale:
        folder.evaluation_file(label).unlink(missing_ok=True)
        folder.sets_file(label).unlink(missing_ok=True)


def add_to_last_row(folder: RunFolder, step: int, values: Mapping[str, float | None]) -> None:
    """No step has two rows of metrics."""

    def lines() -> Iterator[bytes]:
        return (encode(last | dict(values)) if _step_of(line) == step else line for line in read_lines(folder.metrics))

    if (last := last_row(folder.metrics)).get("step") == step:
        write_chunks(folder.metrics.resolve(), lines())
    else:
        append_rows(folder.metrics, [{"step": step, "reward": None, **values}])


def _cut_after(file: Path, step: int) -> int | None:
    """Cut in place, which takes no room on the disk. Returns the number of the first damaged line that stays."""
    position = end = 0
    damaged, is_past = None, False
    for number, line in enumerate(read_lines(file), 1):
        position += len(line)
        if (logged := _step_of(line)) is not None:
            is_past = logged > step
        elif not is_past:
            damaged = damaged or number
        if not is_past:
            end = position
    if file.is_file():
        os.truncate(file, end)
    elif not file.exists():
        file.touch()
    return damaged


def _move_damaged_lines(file: Path, aside: Path) -> None:
    aside.parent.mkdir(exist_ok=True)
    for line in read_lines(file):
        if _step_of(line) is None:
            append_bytes(aside, line)
    write_chunks(file.resolve(), (line for line in read_lines(file) if _step_of(line) is not None))


def _step_of(line: bytes) -> int | None:
    step = (decode(line) or {}).get("step")
    return step if isinstance(step, int) else None


def last_evaluation(folder: RunFolder, step: int) -> tuple[str, Row] | None:
    """Its label and its summary, if the run once ended at this step."""
    saved = folder.read_evaluation()
    if "after" in saved and last_row(folder.metrics).get("step", 0) <= step:
        label, summary = "after", saved["after"]
    else:
        label, summary = f"step-{step}", saved.get("earlier", {}).get(str(step))
    return (label, summary) if summary and folder.evaluation_file(label).exists() else None


def keep_last_evaluation(folder: RunFolder, from_step: int, last_step: int) -> None:
    """When a run is given more steps, `after` becomes the evaluation of the step that it had ended at.

    Call it before the logs are rewound to `from_step`.
    """
    evaluation, ended = folder.read_evaluation(), max(from_step, last_row(folder.metrics).get("step", 0))
    if "after" not in evaluation or not 0 < ended < last_step:
        return
    for file_of in (folder.evaluation_file, folder.sets_file):
        if file_of("after").exists():
            file_of("after").replace(file_of(f"step-{ended}"))
    earlier = {**evaluation.get("earlier", {}), str(ended): evaluation.pop("after")}
    write_json(folder.evaluation_summary, {**evaluation, "earlier": earlier})
