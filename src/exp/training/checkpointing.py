"""Which checkpoint a run starts from, when it saves and what, and how all ranks stop on the same step."""

import pickle
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from exp.data.splits import check_same_rows
from exp.errors import SaveError, UserError, first_line
from exp.job import Job
from exp.models.sharding import has_sharded_checkpoints
from exp.progress import made_progress
from exp.runs import checkpoints
from exp.runs.checkpoints import Checkpoint, checksums
from exp.runs.compute import clock
from exp.runs.files import flush, needing_room, open_weights_to_readers
from exp.runs.final_model import recover
from exp.runs.folder import RunFolder
from exp.runs.lineage import needed_checkpoints, needs_of, neighbouring_runs
from exp.runs.record import Branch
from exp.runs.recorder import last_evaluation
from exp.runs.trust import sign_checkpoint
from exp.tasks.scores import Evaluation
from exp.training.experience.bounds import for_branch
from exp.training.stage import Stage

T = TypeVar("T")


@runtime_checkable
class Stateful(Protocol):
    """A dataset, reward or trainer with these methods has its state saved in every checkpoint, on each rank."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any) -> None: ...


def _outdated_parts(branch: Branch) -> list[str]:
    """The stateful parts whose state followed from settings that the branch has changed."""
    parts = [key.removesuffix("._target_") for key in branch.changed if key.endswith("._target_")]
    parts += [key.removesuffix(".function") for key in branch.changed if key.endswith(".function")]
    return parts + (["peak", "gaming"] if branch.evaluates_anew else [])


class Checkpointing(TrainerCallback):
    """Puts a save off until the batch in use is used up: that one is not saved, so only there is resume exact."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._trainer, self._job = stage, stage.trainer, stage.job
        self._scores: dict[int, float | None] = {}  # by step, what picks the best checkpoint
        self._folder = self._job.folder.checkpoints
        self._settings = self._job.config.checkpoint
        # Trainer would delete the oldest checkpoint before the newest is sealed.
        self._keep_last, stage.trainer.args.save_total_limit = stage.trainer.args.save_total_limit, None
        self._saved_state: dict[str, Any] = {}
        self._start: Checkpoint | None = None
        self._branch: Branch | None = None  # if that checkpoint is another run's
        self._neighbours: list[RunFolder] = []  # runs nearby that need some run's checkpoint
        self._best_score: float | None = None
        self._due = self._stopping = self._closing = self._may_prune = False
        self._saving: Path | None = None
        self._saved_at, self._saved_step = time.monotonic(), 0

    def find_start(self) -> Checkpoint | None:
        folder = self._job.folder
        self._start = start = _choose_start(self._job)
        best = _from_rank_0(self._job, lambda: checkpoints.best_checkpoint(self._folder))
        self._best_score = best.score if best else None
        if start:
            check_same_rows(start.data, self._stage.splits.whole_fingerprint)
            self._saved_state = pickle.loads(self._state_file(start.path).read_bytes())
            self._branch, self._saved_step = folder.read_record().branch_at(start.step), start.step
        for name in _outdated_parts(self._branch) if self._branch else ():
            self._saved_state.pop(name, None)
        if self._branch and "bounds" in self._saved_state:
            self._saved_state["bounds"] = for_branch(self._saved_state["bounds"], self._branch)
        for name in self._saved_state.keys() & {"peak", "gaming"}:  # first, since they say whether any step is left
            self._parts()[name].load_state_dict(self._saved_state.pop(name))
        if start and not start.is_reviewed and (evaluation := self._saved_evaluation(start.step)):
            self.review(start.step, evaluation)
        if start and self._job.is_main:
            self._neighbours = list(needs_of(neighbouring_runs(folder)))
        return start

    def review(self, step: int, evaluation: Evaluation) -> None:
        """Called on every rank, once for each evaluated step."""
        self._scores[step] = score = self._stage.review(step, evaluation)
        if not step or step != self._saved_step:
            return
        if self._is_best(step):
            self._best_score = score
        if self._job.is_main:
            with needing_room(path := checkpoints.checkpoint_path(self._folder, step)):
                checkpoints.set_score(path, score)

    def _saved_evaluation(self, step: int) -> Evaluation | None:
        """A run's last evaluation follows its last save, so only an attempt that goes on from there can count it."""
        found = last_evaluation(self._job.folder, step) if self._job.is_main else None
        evaluation: Evaluation | None = gather_object([found and self._stage.read_evaluation(*found)])[0]
        return evaluation

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        goes_on = self._start and state.max_steps > self._start.step and not self._stage.why_stop()
        if self._start and self._start.is_closing and goes_on:
            raise UserError(
                f"{self._start.path.name} holds only what is needed to finish the run, and can't be trained on from. "
                f"Finish it first, by resuming with trainer.max_steps={self._start.step}."
            )
        if self._start:
            self._stage.load_files(self._start.path)
        for name, part in self._parts().items():
            if name in self._saved_state:
                part.load_state_dict(self._saved_state.pop(name))
        if self._branch:
            self._trainer.take_new_settings(self._branch)
        self._saved_at, self._saved_step = time.monotonic(), state.global_step
        self._job.stop.defer()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._prune()  # only now, when the newest checkpoint's weights have been good for another step
        saves, minutes = args.save_strategy != "no", self._settings.minutes
        overdue = saves and minutes is not None and time.monotonic() - self._saved_at > 60 * minutes
        # Signals and clocks differ between ranks, and a save takes all of them.
        self._stopping, overdue = self._on_any_rank(self._job.stop.is_wanted, overdue)
        self._due |= control.should_save or self._stopping or overdue
        self._due |= saves and bool(self._stage.ends_phase(state.global_step) or self._stage.why_stop())
        wanted = self._due or (saves and self._is_best(state.global_step))
        self._save_if(wanted, state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._due |= control.should_save and state.global_step != self._saved_step  # never write over a sealed one
        self._save_if(self._due, state, control)
        is_over = state.global_step >= state.max_steps or control.should_training_stop
        if is_over and state.global_step != self._saved_step and not control.should_save:
            # The last evaluation may yet fail.
            self._closing, args.save_only_model = True, not has_sharded_checkpoints(self._trainer.accelerator)
            self._begin_save(state, control)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        step, barrier = state.global_step, self._trainer.accelerator.wait_for_everyone
        path = checkpoints.checkpoint_path(self._folder, step)
        path.mkdir(parents=True, exist_ok=True)
        self._stage.save_files(path)
        own_state = {name: part.state_dict() for name, part in self._parts().items()}
        self._state_file(path).write_bytes(pickle.dumps(own_state))
        made_progress()
        barrier()
        if self._job.is_main:
            sign_checkpoint(path)
        barrier()  # the ranks share out the folder's files, so all must see the same ones
        sums = dict(gather_object(list(self._flush_and_hash(path).items())))
        if self._job.is_main:
            data = self._stage.splits.whole_fingerprint
            checkpoints.seal(
                self._folder, step, self._scores.get(step), data, sums, self._closing, step in self._scores
            )
            with suppress(OSError):
                checkpoints.proof_of_saving(self._job.folder).touch()
        self._saving, self._due, self._may_prune = None, False, True
        if self._stopping:
            self._prune()
        self._saved_at, self._saved_step = time.monotonic(), step
        barrier()
        clock.enter("other")
        if self._is_best(step):
            self._best_score = self._scores[step]
        if self._stopping:
            raise KeyboardInterrupt

    def finish(self) -> None:
        """Delete the checkpoints that are no longer needed, once the final model is in place."""
        self._may_prune = True
        self._prune()
        latest = checkpoints.latest_checkpoint(self._folder) if self._job.is_main else None
        if latest and latest.is_closing and latest.path not in self._needed():
            checkpoints.discard(latest.path)

    @contextmanager
    def explaining_failed_saves(self) -> Iterator[None]:
        """torch and safetensors each have errors of their own for a full disk, and none says so."""
        try:
            yield
        except Exception as error:
            path, latest = self._saving, checkpoints.latest_checkpoint(self._folder)
            if path is None or (latest and latest.path == path):
                raise
            free = shutil.disk_usage(self._folder if self._folder.exists() else self._job.folder.path).free
            with suppress(OSError):
                checkpoints.discard(path)  # which leaves room to record the failure
                if self._trainer.accelerator.num_processes > 1:
                    checkpoints.begin_writing(path)  # or what other ranks still write would pass for damage
            kept = f" {latest.path.name} is intact." if latest else ""
            raise SaveError(
                f"{path.name} could not be written ({first_line(error)}). Its disk had {free / 1e9:.2f} GB free; "
                f"if the disk or your quota is full, make room and resume.{kept}"
            ) from error

    def _save_if(self, wanted: bool, state: TrainerState, control: TrainerControl) -> None:
        control.should_save = False
        if wanted and self._trainer.may_save():
            self._begin_save(state, control)

    def _begin_save(self, state: TrainerState, control: TrainerControl) -> None:
        clock.enter("saving")
        control.should_save, self._saving = True, checkpoints.checkpoint_path(self._folder, state.global_step)
        if self._job.is_main:
            checkpoints.begin_writing(self._saving)
        self._trainer.accelerator.wait_for_everyone()

    def _flush_and_hash(self, path: Path) -> dict[str, str]:
        """Both at once, since one waits for the disk and the other for the processor."""
        ranks = self._trainer.accelerator
        with ThreadPoolExecutor(1) as thread:
            sums = thread.submit(checksums, path, checkpoints.file_names(path), self._job.rank, ranks.num_processes)
            if ranks.is_local_main_process:
                open_weights_to_readers(path)
                checkpoints.flush_to_disk(path)
            for log in (self._job.folder.metrics, self._job.folder.samples) if self._job.is_main else ():
                with suppress(OSError):  # a log is no reason to lose the checkpoint
                    flush(log)
            return sums.result()

    def _prune(self) -> None:
        if self._may_prune and self._job.is_main:
            checkpoints.prune(self._folder, self._keep_last, self._settings.keep_best, self._needed())
        self._may_prune = False

    def _needed(self) -> dict[Path, RunFolder]:
        return needed_checkpoints(self._job.folder, needs_of(self._neighbours))

    def _is_best(self, step: int) -> bool:
        score = self._scores.get(step) if self._settings.keep_best else None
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


def _choose_start(job: Job) -> Checkpoint | None:
    """The newest checkpoint whose every byte is as it was saved. Called on every rank."""
    folder = job.folder
    if job.is_main:
        recover(folder.final_model)
        for sentence in checkpoints.clear_unsound(folder.checkpoints):
            job.note(sentence)
    while start := _from_rank_0(job, lambda: checkpoints.latest_checkpoint(folder.checkpoints)):
        altered = gather_object(checkpoints.altered_files(start.path, job.rank, PartialState().num_processes))
        if not altered:
            break
        if job.is_main:
            job.note(checkpoints.set_aside(start.path, f"{altered[0]} has other bytes than were saved"))
    if problem := _from_rank_0(job, lambda: _why_not_start(folder, start)):
        raise UserError(problem)
    if job.is_main:
        checkpoints.choose_mark(folder)
    return start


def _from_rank_0(job: Job, read: Callable[[], T]) -> T:
    """Rank 0 alone lists and renames the run's files, since other nodes may see its changes late."""
    return gather_object([read()] if job.is_main else [])[0]


def _why_not_start(folder: RunFolder, start: Checkpoint | None) -> str | None:
    anew = f"To start over in a new folder: python -m exp.run --config-path {shlex.quote(str(folder))}"
    if foreign := checkpoints.foreign_checkpoints(folder.checkpoints, start.step if start else 0):
        return f"{foreign[0]} is not this run's, and a save could overwrite it. Give the run a folder of its own."
    if start:
        return None
    if damaged := ", ".join(path.name for path in checkpoints.damaged_checkpoints(folder.checkpoints)):
        return (
            f"Every checkpoint in {folder}/checkpoints is damaged ({damaged}). The run's logs are left as they are. "
            f"Restore a checkpoint from a copy, under its first name, and resume.\n{anew}"
        )
    if folder.checkpoints.is_symlink() and not folder.checkpoints.exists():
        return f"{folder}/checkpoints is a link to {folder.checkpoints.readlink()}, which is not there.\n{anew}"
    if folder.final_model.exists():
        return f"{folder} has a final model, but no checkpoint to go on from. Use model.path={folder}.\n{anew}"
    if checkpoints.proof_of_saving(folder).exists():
        return (
            f"The checkpoints of {folder} are gone. The run's logs are left as they are. "
            f"Restore {folder}/checkpoints from a copy, and resume.\n{anew}"
        )
    return None
