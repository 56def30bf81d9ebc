"""Go through a run without training: for `dry_run=true`, before every submission, and for `exp fetch`."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich.text import Text

from exp.config.components import build
from exp.config.deepspeed import check_deepspeed, overruled_note
from exp.config.schema import LauncherConfig, RunConfig
from exp.errors import UserError
from exp.estimates.needs import Needs, shortfalls
from exp.launch.slurm.chain import awaited_run, config_to_check
from exp.patching import environment, replaced
from exp.runs.folder import RunFolder
from exp.terminal.console import new_console, print_labelled
from exp.worker.output import output_to

if TYPE_CHECKING:
    from exp.job import Trial


def rehearse(config: RunConfig, trial: "Trial") -> tuple[Needs, str]:
    """What the run needs, and the plan that it would print."""
    import torch

    from exp.job import Job

    if pairs := awaited_run(config.dataset.arguments.get("path"), config):
        return Needs(), f"note     only the settings are checked, since {pairs} has yet to make the data\n"
    given, config = config, config_to_check(config)
    if trial == "all" and config.reward != given.reward:
        trial = "functions"  # a reward model that has yet to be trained can't be tried
    plan = io.StringIO()
    with (
        environment(os.environ),  # what libraries write there would be passed on to the job
        tempfile.TemporaryDirectory() as scratch,
        output_to(Path(scratch) / "log"),
        _hub(config.launcher.offline),
    ):
        check_deepspeed(config.hardware.deepspeed)
        job = Job(config, RunFolder(Path(scratch)), torch.device("meta"), 0, new_console(plan))
        job.say(overruled_note(config.hardware.deepspeed))
        needs = build(config.algo, "algo").rehearse(job, trial)
        if config.launcher.offline:
            for fetch in needs.downloads:
                fetch()
    return needs, plan.getvalue()


def check_before_queue(config: RunConfig) -> None:
    needs, plan = rehearse(config, "functions" if config.launcher.try_rewards else "none")
    print_labelled(new_console(), warnings_in(plan))
    print_labelled(new_console(), [("warning", text) for text in shortfalls(needs, config)])
    print_labelled(new_console(), missing_program(config.launcher))


def warnings_in(plan: str) -> list[tuple[str, str]]:
    lines = (Text.from_ansi(line).plain.partition(" ") for line in plan.splitlines())  # FORCE_COLOR adds styles
    return [(label, text.lstrip()) for label, _, text in lines if label == "warning"]


def missing_program(launcher: LauncherConfig) -> list[tuple[str, str]]:
    """Only a warning, since the nodes or `launcher.setup` may provide it."""
    setting, program = ("wrapper", launcher.wrapper[0]) if launcher.wrapper else ("python", launcher.python)
    if program and not shutil.which(program):
        return [("warning", f"launcher.{setting} names {program}, which this machine lacks. The nodes must have it.")]
    return []


@contextmanager
def _hub(offline: bool) -> Iterator[None]:
    """Offline, see the cache as the job will."""
    if not offline:
        yield
        return
    import datasets.config
    import huggingface_hub.constants

    try:
        with (
            replaced(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
            replaced(datasets.config, "HF_HUB_OFFLINE", True),
        ):
            yield
    except (UserError, ConnectionError) as error:
        advice = "With launcher.offline=true only the cache counts. To fill it, run `exp fetch` with these overrides."
        raise UserError(f"{error}\n{advice}") from error
