"""Take a folder for a run: a new one, or an earlier run's to continue, but never one that would be overwritten."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from exp.config.credentials import hide
from exp.config.roles import Role
from exp.config.run_paths import is_run, saved_place
from exp.config.schema import RunConfig, roles_of
from exp.errors import UserError
from exp.launch.branching import start_branch, trunk_of
from exp.launch.slurm.queue import has_live_job, read_queue
from exp.runs import continuity
from exp.runs.checkpoints import latest_checkpoint
from exp.runs.continuity import has_begun
from exp.runs.files import Row
from exp.runs.folder import RunFolder, new_folder
from exp.runs.lineage import check_same_sources
from exp.runs.migration import corrections
from exp.runs.record import now
from exp.runs.terminal.console import new_console, print_labelled
from exp.runs.trust import check_own, sign_run
from exp.runs.warnings import forget_warnings
from exp.worker.rank import current_inputs


@contextmanager
def claimed_folder(config: RunConfig, trust: bool = False) -> Iterator[RunFolder]:
    is_new = not (config.run_dir and config.run_dir.expanduser().exists())
    path = config.run_dir.expanduser().resolve() if config.run_dir else new_folder(config.output_root, str(config.name))
    folder = RunFolder(path)
    if path.is_dir() and not folder.read_record().status and {entry.name for entry in path.iterdir()} - {"logs"}:
        raise UserError(f"run_dir={folder} holds files that are not a run's. Give a new or empty folder.")
    hide(config.model_dump(mode="json"))  # which puts its secrets into the environment that the ranks inherit
    with locking_folder(folder):
        if trust and is_run(path):
            sign_run(path)
        try:
            if config.branch_from:
                _branch(folder, config, config.branch_from, trust)
            yield folder
        finally:
            if is_new and not is_run(path):  # refused before it became a run
                shutil.rmtree(path, ignore_errors=True)


def _branch(folder: RunFolder, config: RunConfig, start: Path, trust: bool) -> None:
    """The same command with the same run_dir resumes the branch."""
    if folder.config_file.exists():
        if not ((branch := folder.read_record().branch) and start.expanduser().absolute().is_relative_to(branch.trunk)):
            raise UserError(f"{folder} holds a run that is no branch of that one. Give another run_dir.")
        if start.name.startswith("checkpoint-") and start.name != f"checkpoint-{branch.step}":
            raise UserError(f"{folder} is a branch from step {branch.step}. Use exp resume, or give another run_dir.")
        return
    if not trust:
        check_own(trunk_of(start).path)
    start_branch(folder, config)


@contextmanager
def locking_folder(folder: RunFolder) -> Iterator[None]:
    lock = FileLock(folder.lock_file)
    try:
        folder.logs.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=1)  # `exp ls` takes it for an instant
    except Timeout:
        raise UserError(f"{folder} is in use by a running process. Wait for it, or give another run_dir.") from None
    except OSError as error:
        raise UserError(f"run_dir={folder}: can't write there ({error.strerror}).") from None
    try:
        record = folder.read_record()
        if has_live_job(record, read_queue([record])):
            raise UserError(f"{folder} belongs to SLURM's job {record.job_id}. Wait for it, or use `exp cancel`.")
        yield
    finally:
        lock.release()


def has_work_left(folder: RunFolder, config: RunConfig) -> bool:
    """Whether `config` asks for more than the folder has. Refuses a config that would spoil what is there."""
    if not has_begun(folder):
        return True
    inputs = cache(lambda: current_inputs(continuity.with_pinned_commits(folder, config)))
    if not _asks_for_more(folder, config, _changed_settings(folder, config, inputs)):
        return False
    if not config.dry_run:
        check_own(folder.path)
    check_same_sources(folder, config)
    continuity.check_inputs(folder, inputs(), config.accept_changes)
    return True


def prepare_attempt(folder: RunFolder, config: RunConfig) -> Row:
    """Record the inputs of a new attempt, before `run.json` is rewritten. Returns fields for that record."""
    print_labelled(new_console(), [("note", text) for text in _prepare_inputs(folder, config)])
    if (place := saved_place(folder.path)) in (None, folder.path):
        return {}
    return {"moved_from": [str(place), *folder.read_record().moved_from]}


def _prepare_inputs(folder: RunFolder, config: RunConfig) -> list[str]:
    if not has_begun(folder):
        continuity.begin(folder, now())
        forget_warnings(folder)
        return []
    if not folder.inputs.exists():
        continuity.keep_beginning(folder)
        return corrections(config)
    if not config.accept_changes:
        return []
    inputs = current_inputs(continuity.with_pinned_commits(folder, config))
    changes = continuity.check_inputs(folder, inputs, accept=True)
    continuity.accept_changes(folder, inputs, changes)
    return [f"accepted a change to {change}" for change in changes]


def _changed_settings(folder: RunFolder, config: RunConfig, inputs: Callable[[], continuity.Inputs]) -> set[str]:
    saved, wanted = continuity.comparable_settings(folder, config)
    changed = {key for key in saved | wanted if saved.get(key) != wanted.get(key)}
    harmful = {key for key in changed if Role.RESUMABLE not in roles_of(key, wanted)}
    if harmful and (harmful := harmful - continuity.same_content(folder, inputs(), config)):
        differences = [f"  {key}: {saved.get(key)!r} there, {wanted.get(key)!r} now" for key in sorted(harmful)]
        advice = "Restore these to continue it, or give another run_dir."
        raise UserError("\n".join([f"{folder} holds a run with other settings:", *differences, advice]))
    return changed


def _asks_for_more(folder: RunFolder, config: RunConfig, changed: set[str]) -> bool:
    checkpoint, record = latest_checkpoint(folder.checkpoints), folder.read_record()
    finished = record.is_finished
    reached = (finished and record.steps) or (checkpoint.step if checkpoint else 0)
    if 0 < config.trainer.get("max_steps", -1) < reached:
        raise UserError(f"{folder} is already at step {reached}, past trainer.max_steps. Give another run_dir.")
    epochs = [each.get("num_train_epochs", 0) for each in (config.trainer, folder.read_config_values()["trainer"])]
    if finished and 0 < epochs[0] < epochs[1]:
        raise UserError(f"{folder} has already trained for {epochs[1]:g} epochs. Give another run_dir.")
    asks_for_more = any(Role.EXTENDS in roles_of(key) for key in changed)
    if finished and asks_for_more and not checkpoint:
        raise UserError(f"{folder} is finished and has no checkpoint to go on from. Use model.path={folder} instead.")
    return asks_for_more or not finished
