"""One run, from its config to its last line on the terminal."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from exp.config.overrides import overridden_keys
from exp.config.schema import RunConfig
from exp.errors import Exit
from exp.launch.claim import claimed_folder, has_work_left, prepare_attempt
from exp.launch.fitting import derived_keys, fitted_config
from exp.launch.hardware import this_machine, under_torchrun
from exp.runs.checkpoints import paused_step, saved_step
from exp.runs.files import Row
from exp.runs.folder import RunFolder
from exp.runs.lineage import announce_use
from exp.runs.outcome import DONE, Outcome, forget_failure, record_outcome
from exp.runs.record import Status, provenance
from exp.runs.terminal.console import new_console
from exp.runs.terminal.text import command_for, inert, print_error
from exp.runs.trust import sign_run
from exp.worker.process import exit_as_error
from exp.worker.rank import run_rank


@dataclass(frozen=True)
class Invocation:
    arguments: Sequence[str]  # the command line
    overrides: Sequence[str]  # this job's own, which in a sweep are single values
    in_sweep: bool = False
    resumes: bool = False  # by `exp resume`, which keeps the record of the first command
    from_python: bool = False  # by `exp.train`, which raises what the command line prints
    functions: Sequence[str] = ()  # the rewards that it was given as Python functions
    trust: bool = False  # in a `run_dir` that is someone else's
    pause_at: float | None = None  # the share of its steps that a search's round asks for

    def record(self, given: RunConfig, config: RunConfig) -> Row:
        record = provenance(config.hardware, list(self.arguments)) | {"pause_at": self.pause_at}
        stated = overridden_keys(self.arguments)
        record["origins"] = {key: why for key, why in config.origins.items() if key not in stated}
        if self.resumes and config.run_dir:
            record["derived"] = [key for key in RunFolder(config.run_dir).read_record().derived if key not in stated]
            return {key: value for key, value in record.items() if key != "command"}
        if self.functions:  # no command line makes this run
            rewards = ", ".join(f"{name!r}: ..." for name in self.functions)
            record["command"] = f"exp.train({', '.join([*map(repr, self.arguments), f'reward={{{rewards}}}'])})"
        return record | {"overrides": list(self.overrides), "derived": derived_keys(given, config)}


@exit_as_error()  # from before the user's modules are imported, which may take `_exit` by name
def run_job(given: RunConfig, invocation: Invocation) -> tuple[RunFolder, Outcome]:
    config = fitted_config(given, this_machine())
    with claimed_folder(config, invocation.trust) as folder:
        if not has_work_left(folder, config):
            say_finished(folder)
            return folder, DONE
        record_start(folder, config, "running", invocation.record(given, config))
        return folder, _execute(folder, config, invocation)


def say_finished(folder: RunFolder) -> None:
    new_console().print(f"{inert(str(folder))} is already finished.")


def record_start(folder: RunFolder, config: RunConfig, status: Status, record: Row) -> None:
    forget_failure(folder)
    folder.remember_finished()
    steps = config.trainer.get("max_steps", 0)
    blank = {"ended": None, "error": None, "exit_status": None, "slurm": None, "steps": steps if steps > 0 else None}
    blank |= {"paused_step": None, "stopped_by_search": None}
    folder.update_record(status, **{**blank, **prepare_attempt(folder, config), **record})
    folder.write_config(config.model_copy(update={"run_dir": folder.path}))
    announce_use(folder)
    sign_run(folder.path)


def work_as_rank(folder: RunFolder, quiet: bool = False) -> Outcome:
    """Be a worker in this process, with no parent to report for it."""
    outcome, speaks_for_run = run_rank(folder)
    if speaks_for_run:
        conclude(folder, outcome, quiet=quiet)
    elif outcome.exit != Exit.DONE:
        time.sleep(1)  # our exit has torchrun end the rank that is printing the reason
    return outcome


def _execute(folder: RunFolder, config: RunConfig, invocation: Invocation) -> Outcome:
    from exp.launch import torchrun  # imports torch

    if under_torchrun():
        torchrun.announce_folder(folder)
        return work_as_rank(folder)
    hardware = config.hardware
    # A sweep's jobs get processes of their own, so that one's crash or leftovers can't reach the next.
    if hardware.devices == 1 and not hardware.deepspeed.is_on and not invocation.in_sweep:
        return work_as_rank(folder, quiet=invocation.from_python)
    outcome = torchrun.run_ranks(folder, hardware.devices)
    conclude(folder, outcome, resume_hint=not invocation.in_sweep, quiet=invocation.from_python)
    return outcome


def conclude(folder: RunFolder, outcome: Outcome, resume_hint: bool = True, quiet: bool = False) -> None:
    try:
        record_outcome(folder, outcome)
        if outcome.exit == Exit.BAD_INPUT:
            folder.return_to_finished()
            sign_run(folder.path)
    except OSError as error:
        print_error(f"{folder}/run.json can't be written ({error.strerror}), so it won't say how the run ended.")
    if quiet or outcome.exit == Exit.DONE or (outcome.exit == Exit.INTERRUPTED and paused_step(folder)):
        return
    print_error(outcome.message if outcome.exit == Exit.INTERRUPTED else f"Error: {outcome.message}")
    step = saved_step(folder)
    can_go_on = not folder.read_record().is_finished and not outcome.diverged
    if resume_hint and can_go_on and (step or outcome.exit == Exit.INTERRUPTED):
        print_error(f"To go on from step {step}: {command_for('resume', folder)}")
