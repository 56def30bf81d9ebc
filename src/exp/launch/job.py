"""One run, from its config to its last line on the terminal."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from exp.config.schema import RunConfig
from exp.errors import Exit
from exp.launch.checks import complete_config, derived_keys
from exp.launch.claim import claimed_folder, has_work_left
from exp.launch.hardware import this_machine, under_torchrun
from exp.report.results import override
from exp.report.terminal import inert, new_console
from exp.runs.checkpoints import latest_checkpoint
from exp.runs.folder import RunFolder
from exp.runs.outcome import DONE, Outcome, forget_failure, record_outcome
from exp.runs.provenance import provenance
from exp.worker.rank import run_rank


@dataclass(frozen=True)
class Invocation:
    arguments: Sequence[str]  # the command line
    overrides: Sequence[str]  # this job's own, which in a sweep are single values
    in_sweep: bool = False


def run_job(given: RunConfig, invocation: Invocation) -> tuple[RunFolder, Outcome]:
    config = complete_config(given, this_machine())
    with claimed_folder(config) as folder:
        if not has_work_left(folder, config):
            new_console().print(f"{inert(str(folder))} is already finished.")
            return folder, DONE
        forget_failure(folder)
        record = provenance(config.hardware, list(invocation.arguments))
        record |= {"overrides": list(invocation.overrides), "derived": derived_keys(given, config)}
        folder.update_record("running", **record, ended=None, error=None)
        folder.write_config(config.model_copy(update={"run_dir": folder.path}))
        return folder, _execute(folder, config, invocation)


def work_as_rank(folder: RunFolder) -> Outcome:
    """Be a worker in this process, with no parent to report for it."""
    outcome, speaks_for_run = run_rank(folder)
    if speaks_for_run:
        _conclude(folder, outcome)
    elif outcome.exit != Exit.DONE:
        time.sleep(1)  # our exit has torchrun end the rank that is printing the reason
    return outcome


def print_error(message: str) -> None:
    print(inert(message), file=sys.stderr, flush=True)


def _execute(folder: RunFolder, config: RunConfig, invocation: Invocation) -> Outcome:
    from exp.launch import peers, torchrun  # these import torch

    if under_torchrun():
        peers.announce(folder)
        return work_as_rank(folder)
    hardware = config.hardware
    # A sweep's jobs get processes of their own, so that one's crash or leftovers can't reach the next.
    if hardware.world_size == 1 and hardware.deepspeed.stage == 0 and not invocation.in_sweep:
        return work_as_rank(folder)
    outcome = torchrun.run_ranks(folder, hardware.world_size)
    _conclude(folder, outcome, resume_hint=not invocation.in_sweep)
    return outcome


def _conclude(folder: RunFolder, outcome: Outcome, resume_hint: bool = True) -> None:
    record_outcome(folder, outcome)
    if outcome.exit == Exit.DONE:
        return
    print_error(outcome.message if outcome.exit == Exit.INTERRUPTED else f"Error: {outcome.message}")
    if resume_hint and (checkpoint := latest_checkpoint(folder.checkpoints)):
        print_error(f"To go on from step {checkpoint.step}, repeat the command with {override('run_dir', str(folder))}")
