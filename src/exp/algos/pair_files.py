"""The file that `algo=pairs` makes: which replies go into it, as what rows, and how a resumed run goes on with it."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from exp.data.chat.encoding import PromptEncoder
from exp.data.parsing.side_columns import ABOUT_THE_REPLY
from exp.data.records import TEMPLATE_OPTIONS, Text
from exp.data.rows import Record
from exp.errors import UserError
from exp.runs.files import DamagedFile, Row, append_rows, decode, move_file, needing_room, read_lines
from exp.runs.recorder import Recorder
from exp.runs.terminal.console import TrainingProgress
from exp.tasks.task import Task

_LEFT_OUT = "left_out/"
# Columns that SFT would learn in place of the teacher's reply, or take to describe it.
_OF_OTHER_REPLIES = {
    *ABOUT_THE_REPLY,
    *"chosen rejected chosen_stop rejected_stop chosen_reward rejected_reward".split(),
}


class PairWriter:
    """Written by rank 0. A step counts once its row is in the metrics, which says how long the file was then."""

    def __init__(self, task: Task, done: Row, steps: int, method: str) -> None:
        self._job, self._encoder, folder = task.job, task.dataset.encoder, task.job.folder
        self._counts = Counter({name: value for name, value in done.items() if name not in ("step", "bytes")})
        self._file = folder.demonstrations if method in ("demonstrations", "episodes") else folder.pairs
        self._unfinished, self._kind = folder.checkpoints / self._file.name, self._file.stem
        self._method, self._range = method, task.rewards.ranges["reward"]
        if not self._job.is_main:
            return
        folder.update_record("running", steps=steps, data=task.splits.whole_fingerprint)
        if not self._file.exists():  # which it does if the last attempt was killed as it ended
            self._cut_to(done.get("bytes", 0))
        elif done.get("step") != steps:
            raise UserError(f"{self._file} is complete, and its log is not. Use the file, or give another run_dir.")
        self._recorder = Recorder(folder, done.get("step", 0), self._job.warn, self._job.config.tracker)
        self._progress = TrainingProgress(self._job.console, done.get("step", 0), steps)

    def _cut_to(self, size: int) -> None:
        file = self._unfinished
        file.parent.mkdir(exist_ok=True)
        file.touch()
        if file.stat().st_size < size:
            raise UserError(f"{file} has lost {self._kind} that were made. Give another run_dir.")
        os.truncate(file, size)
        for number, line in enumerate(read_lines(file), 1):
            if decode(line) is None:
                raise DamagedFile(f"Line {number} of {file} is damaged. Restore the file, or give another run_dir.")

    def add(self, step: int, made: Sequence[tuple[Record, list[Row]]]) -> None:
        if not self._job.is_main:
            return
        faults = [self._fault(ranked) for _, ranked in made]
        rows = [row for one, fault in zip(made, faults, strict=True) if not fault for row in self._rows(*one)]
        self._counts.update(f"{_LEFT_OUT}{fault}" for fault in faults if fault)
        cut = sum(row["stop"] == "length" for _, ranked in made for row in ranked)
        self._counts.update({self._kind: len(rows), "cut_replies": cut})
        with needing_room(self._unfinished):
            append_rows(self._unfinished, rows, durably=True)
        samples = (row for _, ranked in made for row in ranked)
        self._recorder.samples(step, [{k: v for k, v in row.items() if k != "conversations"} for row in samples])
        self._recorder.commit(step, {**self._counts, "bytes": self._unfinished.stat().st_size})
        self._progress.update(step, self._kind, self._counts[self._kind])

    def _fault(self, ranked: Sequence[Row]) -> str | None:
        if self._method != "episodes":
            return (_demonstration_fault if self._method == "demonstrations" else _pair_fault)(ranked, self._encoder)
        if not (best := _best_whole_episode(ranked)):
            return "every episode failed or was cut"
        return "the lowest reward" if not self._range.is_open and best["reward"] <= self._range.low else None

    def _rows(self, record: Record, ranked: Sequence[Row]) -> list[Row]:
        if self._method == "episodes":
            return list(_best_whole_episode(ranked)["conversations"])
        return [(_demonstration if self._method == "demonstrations" else _pair)(record, ranked)]

    def close(self) -> None:
        if self._job.is_main:
            self._progress.close()
            self._recorder.close()

    def finish(self) -> None:
        if not self._job.is_main:
            return
        counts, job = self._counts, self._job
        faults = "".join(f", {n} left out ({k.removeprefix(_LEFT_OUT)})" for k, n in counts.items() if _LEFT_OUT in k)
        if not counts[self._kind]:
            raise UserError(f"No {self._kind.removesuffix('s')} was made{faults}. See {job.folder}/samples.jsonl.")
        if not self._file.exists():
            with needing_room(self._file):
                move_file(self._unfinished, self._file)
        label = "pairs" if self._kind == "pairs" else "replies"
        job.say([(label, f"{counts[self._kind]} in {job.folder}/{self._file.name}{faults}")])
        if counts["cut_replies"]:
            limit = job.config.trainer["max_completion_length"]
            job.note(f"{counts['cut_replies']} replies were cut at trainer.max_completion_length={limit}")


def _best_whole_episode(ranked: Sequence[Row]) -> Row:
    """Empty if there is none."""
    ended = (row for row in ranked if not ("failure" in row or row["metrics"]["env/unfinished"]))
    return next((row for row in ended if all(call["stop"] != "length" for call in row["calls"])), {})


def _demonstration_fault(replies: Sequence[Row], encoder: PromptEncoder) -> str | None:
    (row,) = replies
    if "failure" in row:
        return str(row["failure"])
    if encoder.template.text and encoder.end_in(_reply(row)):
        return "a reply that holds the end of a turn"
    return None if any(_content(row)) else "an empty reply"


def _pair_fault(ranked: Sequence[Row], encoder: PromptEncoder) -> str | None:
    if len(ranked) < 2:
        return "fewer than two scored replies"
    if failure := next((row["failure"] for row in ranked if "failure" in row), None):
        return str(failure)
    best, worst = ranked[0], ranked[-1]
    if _content(best) == _content(worst):
        return "the same reply twice"
    if encoder.template.text and (encoder.end_in(_reply(best)) or encoder.end_in(_reply(worst))):
        return "a reply that holds the end of a turn"
    if "reward" in best and best["reward"] == worst["reward"]:
        return "equal rewards"
    return None if "reward" in best or any(_content(best)) else "an empty chosen reply"


def _content(row: Row) -> tuple[str, list[Any]]:
    return row["completion"].strip(), [call.get("function") for call in row.get("tool_calls", ())]


def _reply(row: Row) -> Text:
    if "tool_calls" not in row:
        return str(row["completion"])
    return [{"role": "assistant", "content": row["completion"], "tool_calls": row["tool_calls"]}]


def _pair(record: Record, ranked: Sequence[Row]) -> Row:
    best, worst = ranked[0], ranked[-1]
    rewards = {"chosen_reward": best["reward"], "rejected_reward": worst["reward"]} if "reward" in best else {}
    stops = {"chosen_stop": best["stop"], "rejected_stop": worst["stop"]}
    return {**_kept_columns(record), "chosen": _reply(best), "rejected": _reply(worst), **stops, **rewards}


def _demonstration(record: Record, replies: Sequence[Row]) -> Row:
    columns = {name: value for name, value in _kept_columns(record).items() if name.lower() not in _OF_OTHER_REPLIES}
    return {**columns, "completion": _reply(replies[0]), "completion_stop": replies[0]["stop"]}


def _kept_columns(record: Record) -> Row:
    # The prompt holds its system message by now, and read again beside that column would get it twice.
    left = ("system", "completion", "completion_stop", TEMPLATE_OPTIONS)
    return {name: value for name, value in record.items() if name not in left}
