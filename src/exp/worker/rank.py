"""Run one rank's part of the run in a folder."""

import io
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TextIO

from rich.console import Console

from exp.config.components import build
from exp.config.deepspeed import overruled_note
from exp.config.schema import RunConfig
from exp.errors import Exit, UserCodeError
from exp.progress import made_progress
from exp.rewards.function import given_function
from exp.runs import continuity
from exp.runs.compute import counting_time
from exp.runs.folder import RunFolder
from exp.runs.inputs import Input, code_of, named_files, noting_writes, read_inputs
from exp.runs.modules import use_frozen_modules, with_frozen_templates
from exp.runs.outcome import DONE, Outcome, claim_failure, first_failure, mark_done
from exp.runs.stop import WAKE, Stop
from exp.runs.terminal.console import new_console
from exp.worker.process import descriptor_of, exit_as_error, output_to, prepare_environment, quick_imports
from exp.worker.watched import StallLimits, collective_timeout, watched

if TYPE_CHECKING:
    from exp.algos.base import Algorithm
    from exp.job import Job
    from exp.rollout.link import Link


def run_rank(folder: RunFolder) -> tuple[Outcome, bool]:
    """How this rank ended, and whether that is the run's outcome, as opposed to an echo of another rank's failure."""
    rank = int(os.environ.get("RANK", 0)) if "LOCAL_RANK" in os.environ else 0
    log = f"rank{rank}.log"
    with output_to(folder.logs / log) as terminal:
        stop = Stop(partial(_acknowledge, terminal) if rank == 0 else lambda: None)
        exits = _ExitAttempts(folder)
        try:
            with stop.listening(), exit_as_error(exits.record):
                use_frozen_modules()
                config = with_frozen_templates(folder.read_config())
                prepare_environment(config.hardware)
                ranks, limits = config.hardware.devices, StallLimits.of(config)
                with (
                    counting_time(folder, ranks) if rank == 0 else nullcontext(),
                    watched(folder, rank, ranks, limits, descriptor_of(terminal)),
                ):
                    _work(config, folder, rank, new_console(terminal if rank == 0 else sys.stderr), stop)
                exits.raise_if_any()
                mark_done(folder, rank)
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            outcome = Outcome.of(error, f"{folder}/logs/{log}")
            first = claim_failure(folder, outcome)
            traceback.print_exc()
            if first or (recorded := first_failure(folder)) is None:
                return outcome, first
            return recorded, exits.was_first or (rank == 0 and (recorded.stalled or not _has_peers()))
    return DONE, rank == 0


def _has_peers() -> bool:
    return "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


class _ExitAttempts:
    """A call of `os._exit` fails the run, whichever thread makes it and whoever catches the error."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._message, self.was_first = folder, "", False

    def record(self, message: str) -> None:
        self._message = message
        self.was_first |= claim_failure(self._folder, Outcome(Exit.FAILED, message))
        if threading.current_thread() is not threading.main_thread():
            signal.pthread_kill(threading.main_thread().ident or 0, WAKE)
            time.sleep(0.1)  # faulthandler now reads this stack without the GIL, and crashes if it changes meanwhile

    def raise_if_any(self) -> None:
        if self._message:
            raise UserCodeError(self._message)


def _acknowledge(stream: TextIO) -> None:
    """Runs in a signal's handler, which may have interrupted a write through Python's own buffers."""
    terminal = descriptor_of(stream)
    if terminal is None or not isinstance(stream, io.TextIOWrapper):  # a notebook's descriptor is not its cell
        print("\nStopping, once this step is saved.", file=stream)
        return
    hint = " Ctrl-C again stops at once." if os.isatty(terminal) else ""
    try:
        os.write(terminal, f"\nStopping, once this step is saved.{hint}\n".encode())
    except OSError:  # the terminal was closed, and the next line of progress would fail before the save
        os.dup2(sys.stderr.fileno(), terminal)


def _work(config: RunConfig, folder: RunFolder, rank: int, console: Console, stop: Stop) -> None:
    # Imported here, once the environment is set and the noise has somewhere to go.
    with quick_imports():
        from transformers import set_seed

        from exp.job import Job
        from exp.models.onednn import onednn_products
        from exp.worker import devices

        algorithm = build(config.algo, "algo")

    made_progress()
    with devices.joined(config.hardware, rank, collective_timeout(config)) as (device, link):
        made_progress()
        job = Job(config, folder, device, rank, console, stop, link=link)
        job.say([("run", str(folder)), ("hardware", devices.describe(config.hardware, device))])
        job.say(overruled_note(config.hardware.deepspeed))
        set_seed(config.seed)  # the same on every rank, so that all start from the same adapter
        with _checking_inputs(folder, config, job.is_main) as pinned, onednn_products(config.hardware.onednn):
            job = replace(job, config=pinned.model_copy(update={"origins": folder.read_record().origins}))
            if link:
                _train_or_sample(algorithm, job, link)
            else:
                algorithm.run(job)
        if job.is_main:
            with suppress(OSError):  # the results are in place, even if they filled the disk
                folder.update_record("running", peak_memory_gb=devices.peak_memory_gb(device))
        devices.leave()


def _train_or_sample(algorithm: "Algorithm", job: "Job", link: "Link") -> None:
    from exp.training.experience.remote.server import serve

    if job.rank in link.samplers:
        serve(job, link)
    else:
        algorithm.run(job)
        link.order(None)  # which ends the samplers


def current_inputs(config: RunConfig) -> dict[str, Input]:
    given = {f"reward.{name}": given_function(reward) for name, reward in config.reward.items()}
    functions = {key: code_of(function) for key, function in given.items() if function}
    return read_inputs(config) | {key: code for key, code in functions.items() if code.parts}


@contextmanager
def _checking_inputs(folder: RunFolder, config: RunConfig, is_main: bool) -> Iterator[RunConfig]:
    """Whoever started this attempt has checked too, but a job may wait for days, and SLURM requeues it unasked."""
    from exp.data.chat.templates import frozen_date  # imports transformers

    config = continuity.with_pinned_commits(folder, config)
    if is_main:
        now = current_inputs(config)
        continuity.check_inputs(folder, now)
        continuity.record_inputs(folder, now | continuity.recorded_inputs(folder))
        continuity.keep_beginning(folder)
    try:
        with frozen_date(continuity.began(folder)), noting_writes(folder, named_files(config)):
            yield config
    finally:
        if is_main:
            with suppress(OSError):  # a full disk has its own error, which this one must not replace
                continuity.settle_own_files(folder, config)
