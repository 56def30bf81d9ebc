"""Run one rank's part of the run in a folder."""

import io
import os
import sys
import traceback
from contextlib import nullcontext
from functools import partial
from typing import TextIO

from rich.console import Console

from exp.config.components import build
from exp.config.deepspeed import overruled_note
from exp.config.schema import RunConfig
from exp.config.trainer import timeout_of
from exp.runs.compute import counting_time
from exp.runs.folder import RunFolder
from exp.runs.frozen import use_frozen_modules, with_frozen_templates
from exp.runs.outcome import DONE, Outcome, claim_failure
from exp.runs.stop import Stop
from exp.terminal.console import new_console
from exp.worker.environment import prepare_environment, quick_imports
from exp.worker.output import descriptor_of, output_to


def run_rank(folder: RunFolder) -> tuple[Outcome, bool]:
    """How this rank ended, and whether that is the run's outcome, as opposed to an echo of another rank's failure."""
    rank = int(os.environ.get("RANK", 0)) if "LOCAL_RANK" in os.environ else 0
    log = f"rank{rank}.log"
    with output_to(folder.logs / log) as terminal:
        stop = Stop(partial(_acknowledge, terminal) if rank == 0 else lambda: None)
        try:
            with stop.listening():
                use_frozen_modules()
                config = with_frozen_templates(folder.read_config())
                prepare_environment(config.hardware)
                with counting_time(folder, config.hardware.world_size) if rank == 0 else nullcontext():
                    _work(config, folder, rank, new_console(terminal if rank == 0 else sys.stderr), stop)
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            outcome = Outcome.of(error, f"{folder}/logs/{log}")
            first = claim_failure(folder, outcome)
            traceback.print_exc()
            return outcome, first
    return DONE, rank == 0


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
        from exp.worker import devices

        algorithm = build(config.algo, "algo")

    device = devices.join(config.hardware, timeout_of(config.trainer))
    job = Job(config, folder, device, rank, console, stop)
    job.say([("run", str(folder)), ("hardware", devices.describe(config.hardware, device))])
    job.say(overruled_note(config.hardware.deepspeed))
    set_seed(config.seed)  # the same on every rank, so that all start from the same adapter
    algorithm.run(job)
    if job.is_main:
        folder.update_record("running", peak_memory_gb=devices.peak_memory_gb(device))
    devices.leave()
