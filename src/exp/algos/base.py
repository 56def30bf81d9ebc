"""What an algorithm is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import torch
from rich.console import Console

from exp.config.schema import RunConfig
from exp.report.needs import Needs
from exp.report.terminal import print_labelled
from exp.runs.folder import RunFolder
from exp.runs.stop import Stop

Trial = Literal["none", "functions", "all"]  # the rewards that a rehearsal calls; "all" loads reward models


@dataclass(frozen=True)
class Job:
    """One rank's view of a run."""

    config: RunConfig
    folder: RunFolder
    device: torch.device
    rank: int
    console: Console  # the user's terminal on rank 0, the log file elsewhere
    stop: Stop = field(default_factory=Stop)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def say(self, lines: Iterable[tuple[str, str]]) -> None:
        print_labelled(self.console, lines)

    def note(self, text: str) -> None:
        self.say([("note", text)])

    def warn(self, text: str) -> None:
        self.say([("warning", text)])


class Algorithm(ABC):
    """The constructor's parameters are the `algo.*` settings."""

    name = "run"  # ends the folder's name, unless the user gives one

    @abstractmethod
    def complete(self, config: RunConfig) -> RunConfig:
        """Check `config.trainer` and fill in defaults that depend on other settings. Loads nothing."""

    @abstractmethod
    def run(self, job: Job) -> None:
        """Do the work. Called on every rank."""

    def rehearse(self, job: Job, trial: Trial) -> Needs:
        """Check what can be checked without training, and say the plan. On the job's `meta` device no weights load."""
        return Needs()
