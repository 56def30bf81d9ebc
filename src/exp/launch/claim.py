"""Take a folder for a run: a new one, or an earlier run's to continue, but never one that would be overwritten."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from exp.compat.settings import comparable
from exp.config.flat import flattened, is_under
from exp.config.schema import RunConfig
from exp.errors import UserError
from exp.launch.slurm.queue import has_live_job, read_queue
from exp.runs.checkpoints import latest_checkpoint
from exp.runs.files import last_row
from exp.runs.folder import RunFolder, new_folder

LENGTH = ("trainer.max_steps", "trainer.num_train_epochs", "trainer.total_episodes")
# Settings that change nothing about the steps already taken.
_HARMLESS = (
    *("name", "output_root", "run_dir", "dry_run", "launcher", "export", "eval.every", "checkpoint", "timeout"),
    *(f"hardware.{name}" for name in ("gpu", "threads", "cpus", "memory_gb", "gpu_memory_gb")),
    *("algo.max_rows", "algo.token_budget"),  # the cure for running out of memory; they change only the rounding
    *("trainer.save_steps", "trainer.save_strategy", "trainer.save_total_limit", "trainer.logging_steps"),
    "trainer.ddp_timeout",
    *(f"trainer.vllm_server_{name}" for name in ("base_url", "host", "port", "timeout")),
    *("trainer.vllm_group_port", "trainer.vllm_gpu_memory_utilization", "trainer.vllm_enable_sleep_mode"),
)


@contextmanager
def claimed_folder(config: RunConfig) -> Iterator[RunFolder]:
    is_new = not (config.run_dir and config.run_dir.expanduser().exists())
    path = config.run_dir.expanduser().resolve() if config.run_dir else new_folder(config.output_root, str(config.name))
    folder = RunFolder(path)
    if path.is_dir() and not folder.read_record() and {entry.name for entry in path.iterdir()} - {"logs"}:
        raise UserError(f"run_dir={folder} holds files that are not a run's. Give a new or empty folder.")
    with owning(folder):
        try:
            yield folder
        finally:
            if is_new and not folder.read_record():  # refused before it became a run
                shutil.rmtree(path, ignore_errors=True)


@contextmanager
def owning(folder: RunFolder) -> Iterator[None]:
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
        if record.get("slurm") and has_live_job(record, read_queue([record])):
            raise UserError(f"{folder} belongs to SLURM's job {record['job_id']}. Wait for it, or use `exp cancel`.")
        yield
    finally:
        lock.release()


def _has_begun(folder: RunFolder) -> bool:
    has_pieces = any(file.stat().st_size for file in folder.checkpoints.glob("*.jsonl"))
    has_result = folder.read_record().get("status") == "finished" or folder.final_model.exists()
    return bool(has_pieces or has_result or latest_checkpoint(folder.checkpoints) or last_row(folder.metrics))


def reading_as_begun(config: RunConfig) -> RunConfig:
    """A run that has begun goes on reading its data as it did, and any other reads it as we do now."""
    folder = config.run_dir and RunFolder(config.run_dir.expanduser())
    version = None
    if folder and folder.config_file.exists() and folder.read_record() and _has_begun(folder):
        version = folder.read_config_values()["dataset"]["read_as_version"]
    return config.model_copy(update={"dataset": config.dataset.model_copy(update={"read_as_version": version})})


def has_work_left(folder: RunFolder, config: RunConfig) -> bool:
    """Whether `config` asks for more than the folder has. Refuses a config that would spoil what is there."""
    if not _has_begun(folder):
        return True
    checkpoint, record = latest_checkpoint(folder.checkpoints), folder.read_record()
    finished = record.get("status") == "finished"
    saved, wanted = (comparable(flattened(v)) for v in (folder.read_config_values(), config.model_dump(mode="json")))
    changed = {key for key in saved | wanted if saved.get(key) != wanted.get(key)}
    if harmful := sorted(key for key in changed if not is_under(key, _HARMLESS + LENGTH)):
        differences = [f"  {key}: {saved.get(key)!r} there, {wanted.get(key)!r} now" for key in harmful]
        advice = "Restore these to continue it, or give another run_dir."
        raise UserError("\n".join([f"{folder} holds a run with other settings:", *differences, advice]))
    reached = (finished and record.get("steps")) or (checkpoint.step if checkpoint else 0)
    if 0 < config.trainer.get("max_steps", -1) < reached:
        raise UserError(f"{folder} is already at step {reached}, past trainer.max_steps. Give another run_dir.")
    epochs = [flat.get("trainer.num_train_epochs", 0) for flat in (wanted, saved)]
    if finished and 0 < epochs[0] < epochs[1]:
        raise UserError(f"{folder} has already trained for {epochs[1]:g} epochs. Give another run_dir.")
    asks_for_more = any(is_under(key, (*LENGTH, "export")) for key in changed)
    if finished and asks_for_more and not checkpoint:
        raise UserError(f"{folder} is finished and has no checkpoint to go on from. Use model.path={folder} instead.")
    return asks_for_more or not finished
