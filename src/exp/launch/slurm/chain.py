"""`launcher.after`: a job that starts once another run has finished."""

from pathlib import Path

from exp.config.schema import LauncherConfig, ModelConfig, RunConfig
from exp.errors import UserError
from exp.launch.slurm.queue import has_live_job, read_queue
from exp.launch.status import runs_of, true_status
from exp.report.text import command_for
from exp.runs.folder import RunFolder


def awaited_jobs(launcher: LauncherConfig) -> list[str]:
    records = {folder: folder.read_record() for folder in (runs_of(launcher.after) if launcher.after else [])}
    unfinished = {folder: record for folder, record in records.items() if record["status"] != "finished"}
    queue = read_queue(unfinished.values())
    for folder, record in unfinished.items():
        if not has_live_job(record, queue):
            raise UserError(
                f"launcher.after: {folder} is {true_status(folder, record, queue)}, with no job in SLURM's queue to "
                f"wait for. Let it finish, or queue it: {command_for('resume', folder)}"
            )
    return [record["job_id"] for record in unfinished.values()]


def model_to_check(config: RunConfig) -> ModelConfig:
    """A model that is still to be trained has the shape and the tokenizer of the one that it starts from."""
    path = Path(config.model.path)
    source = RunFolder(path.parent if path.name == "final_model" else path)
    if not config.launcher.after or source not in runs_of(config.launcher.after) or source.final_model.exists():
        return config.model
    start = model_to_check(source.read_config())
    inherited = {"tokenizer": config.model.tokenizer or start.tokenizer, "path": start.path, "revision": start.revision}
    return config.model.model_copy(update=inherited)
