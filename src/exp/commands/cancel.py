"""`exp cancel`: stop a run or a sweep for good, after it has saved."""

import os
import platform
import signal
import time
from contextlib import suppress
from pathlib import Path

from exp.errors import Exit, UserError
from exp.launch.slurm.follow import until_ended
from exp.launch.slurm.node import cancel_file
from exp.launch.slurm.queue import Queue, SlurmError, call, has_live_job, job_state, read_queue
from exp.launch.status import ACTIVE, is_held, runs_of, true_status
from exp.runs.checkpoints import latest_checkpoint
from exp.runs.files import Row
from exp.runs.folder import RunFolder
from exp.runs.outcome import INTERRUPTED, record_outcome
from exp.runs.stop import TIME_LIMIT_WARNING
from exp.terminal.text import command_for, inert


def cancel(run: Path, now: bool = False) -> Exit:
    records = {folder: folder.read_record() for folder in runs_of(run)}
    queue = read_queue(record for record in records.values() if record["status"] != "finished")
    if queue is None:
        raise UserError("squeue doesn't answer. Cancel from a machine that reaches this run's cluster.")
    active = {folder: record for folder, record in records.items() if true_status(folder, record, queue) in ACTIVE}
    home = RunFolder(run.expanduser().resolve())
    if not active:
        print(inert(f"Nothing in {home} is queued or running."))
        return Exit.DONE
    jobs = {folder: record for folder, record in active.items() if has_live_job(record, queue)}
    if not now:
        print("Waiting for the current step to be saved. --now stops at once.", flush=True)
    _cancel_jobs(jobs, queue, now)
    for folder in active.keys() - jobs.keys():
        _stop_process(folder, active[folder], now)
    for folder in active:
        _report(folder)
    print(f"To go on: {command_for('resume', home)}")
    return Exit.DONE


def _cancel_jobs(jobs: dict[RunFolder, Row], queue: Queue, now: bool) -> None:
    for folder, record in jobs.items():
        cancel_file(folder, record["job_id"]).touch()
    saving = [
        r["job_id"] for r in jobs.values() if not now and r["status"] == "running" and job_state(r, queue) == "RUNNING"
    ]
    try:
        # Those that wait go first, or they would start in the place of those that stop.
        if waiting := [record["job_id"] for record in jobs.values() if record["job_id"] not in saving]:
            call("scancel", "--quiet", *waiting)
        if saving:  # a plain scancel leaves only seconds to save
            call("scancel", "--quiet", f"--signal={TIME_LIMIT_WARNING.name.removeprefix('SIG')}", *saving)
    except SlurmError as error:
        raise UserError(str(error)) from None
    for _ in until_ended(list(jobs)) if jobs else ():
        pass


def _stop_process(folder: RunFolder, record: Row, now: bool) -> None:
    if (host := record["hardware"]["host"]) != platform.node():
        job = f", or end its allocation with scancel {record['job_id']}" if record.get("job_id") else ""
        raise UserError(f"{folder} is running on {host}. Run exp cancel there{job}.")
    with suppress(ProcessLookupError):
        os.kill(record["pid"], signal.SIGTERM)
        if now:
            time.sleep(0.5)
            os.kill(record["pid"], signal.SIGINT)
    while is_held(folder):
        time.sleep(0.2)


def _report(folder: RunFolder) -> None:
    if folder.read_record()["status"] in ACTIVE:
        record_outcome(folder, INTERRUPTED)
    status, checkpoint = folder.read_record()["status"], latest_checkpoint(folder.checkpoints)
    print(inert(f"{folder}: {status}, {f'saved at step {checkpoint.step}' if checkpoint else 'with no checkpoint'}"))
