"""When a run saves, what it saves beside the trainer's files, and how all ranks stop on the same step."""

import pickle
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from exp.data.splits import Splits
from exp.errors import SaveError, UserError, first_line
from exp.runs import checkpoints
from exp.runs.checkpoints import Checkpoint
from exp.training.stage import Stage


@runtime_checkable
class Stateful(Protocol):
    """A dataset, reward or trainer with these methods has its state saved in every checkpoint, on each rank."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any) -> None: ...


def check_same_data(start: Checkpoint | None, splits: Splits) -> None:
    if start and start.data != splits.whole_fingerprint:
        raise UserError(
            f"The dataset's rows have changed since step {start.step} was saved. "
            "Restore the data to continue this run, or give another run_dir."
        )


class Checkpointing(TrainerCallback):
    """Puts a save off until the sampled batch is used up: completions are not saved, so only there is resume exact."""

    def __init__(self, stage: Stage, score_at: Callable[[int], float | None]) -> None:
        self._stage, self._trainer, self._job, self._score_at = stage, stage.trainer, stage.job, score_at
        self._folder = self._job.folder.checkpoints
        self._settings = self._job.config.checkpoint
        # Trainer would delete the oldest checkpoint before the newest is sealed.
        self._keep_last, stage.trainer.args.save_total_limit = stage.trainer.args.save_total_limit, None
        self._saved_state: dict[str, Any] = {}
        self._start: Path | None = None
        self._best_score: float | None = None
        self._due = self._stopping = False
        self._saving: Path | None = None
        self._saved_at, self._saved_step = time.monotonic(), 0

    def find_start(self) -> Checkpoint | None:
        if self._job.is_main:
            for sentence in checkpoints.clear_unsound(self._folder):
                self._job.note(sentence)
        self._trainer.accelerator.wait_for_everyone()
        best = checkpoints.best_checkpoint(self._folder)
        self._best_score = best.score if best else None
        if start := checkpoints.latest_checkpoint(self._folder):
            check_same_data(start, self._stage.splits)
            self._start, self._saved_state = start.path, pickle.loads(self._state_file(start.path).read_bytes())
        return start

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._start:
            self._trainer.load_files(self._start)
        for name, part in self._parts().items():
            if name in self._saved_state:
                part.load_state_dict(self._saved_state.pop(name))
        self._saved_at, self._saved_step = time.monotonic(), state.global_step
        self._job.stop.defer()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        saves, minutes = args.save_strategy != "no", self._settings.minutes
        overdue = saves and minutes is not None and time.monotonic() - self._saved_at > 60 * minutes
        # Signals and clocks differ between ranks, and a save takes all of them.
        self._stopping, overdue = self._on_any_rank(bool(self._job.stop.received), overdue)
        self._due |= control.should_save or self._stopping or overdue
        self._due |= saves and self._stage.ends_phase(state.global_step)
        wanted = self._due or (saves and self._is_best(state.global_step))
        self._save_if(wanted, state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._due |= control.should_save and state.global_step != self._saved_step  # never write over a sealed one
        self._save_if(self._due, state, control)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        step, barrier = state.global_step, self._trainer.accelerator.wait_for_everyone
        path = checkpoints.checkpoint_path(self._folder, step)
        path.mkdir(parents=True, exist_ok=True)
        self._trainer.save_files(path)
        own_state = {name: part.state_dict() for name, part in self._parts().items()}
        self._state_file(path).write_bytes(pickle.dumps(own_state))
        barrier()
        if self._trainer.accelerator.is_local_main_process:
            checkpoints.flush_to_disk(path)
        barrier()
        if self._job.is_main:
            checkpoints.seal(self._folder, step, self._score_at(step), self._stage.splits.whole_fingerprint)
            checkpoints.prune(self._folder, self._keep_last, self._settings.keep_best)
        self._saving, self._due = None, False
        self._saved_at, self._saved_step = time.monotonic(), step
        barrier()
        if self._is_best(step):
            self._best_score = self._score_at(step)
        if self._stopping:
            raise KeyboardInterrupt

    @contextmanager
    def explaining_failed_saves(self) -> Iterator[None]:
        """torch and safetensors each have errors of their own for a full disk, and none says so."""
        try:
            yield
        except Exception as error:
            path, latest = self._saving, checkpoints.latest_checkpoint(self._folder)
            if path is None or (latest and latest.path == path):
                raise
            free = shutil.disk_usage(self._job.folder.path).free
            shutil.rmtree(path, ignore_errors=True)  # which leaves room to record the failure
            kept = f" {latest.path.name} is intact." if latest else ""
            raise SaveError(
                f"{path.name} could not be written ({first_line(error)}). Its disk had {free / 1e9:.2f} GB free; "
                f"if the disk or your quota is full, make room and resume.{kept}"
            ) from error

    def _save_if(self, wanted: bool, state: TrainerState, control: TrainerControl) -> None:
        control.should_save = wanted and self._trainer.may_save()
        if control.should_save:
            self._saving = checkpoints.checkpoint_path(self._folder, state.global_step)

    def _is_best(self, step: int) -> bool:
        score = self._score_at(step) if self._settings.keep_best else None
        return score is not None and (self._best_score is None or score > self._best_score)

    def _on_any_rank(self, *flags: bool) -> list[bool]:
        accelerator = self._trainer.accelerator
        counts = accelerator.reduce(torch.tensor(flags, dtype=torch.float32, device=accelerator.device), "sum")
        return [count > 0 for count in counts.tolist()]

    def _parts(self) -> dict[str, Stateful]:
        parts = self._stage.stateful_parts()
        # A reward that is a torch module has these methods too, for weights that never change.
        return {n: p for n, p in parts.items() if isinstance(p, Stateful) and not isinstance(p, torch.nn.Module)}

    def _state_file(self, checkpoint: Path) -> Path:
        return checkpoint / f"state_rank{self._job.rank}.pkl"
