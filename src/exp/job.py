"""One rank's view of a run."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from rich.console import Console

from exp.config.schema import RunConfig
from exp.rollout.link import Link
from exp.runs.folder import RunFolder
from exp.runs.stop import Stop
from exp.runs.terminal.console import print_labelled
from exp.runs.warnings import keep_warnings

Trial = Literal["none", "functions", "all"]  # the rewards that a rehearsal calls; "all" loads reward models


@dataclass(frozen=True)
class Job:
    config: RunConfig
    folder: RunFolder
    device: torch.device
    rank: int
    console: Console  # the user's terminal on rank 0, the log file elsewhere
    stop: Stop = field(default_factory=Stop)
    warnings: list[str] = field(default_factory=list)  # those that it has said
    link: Link | None = None  # between the trainers and `hardware.samplers`

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def with_config(self, **sections: Any) -> "Job":
        return replace(self, config=self.config.model_copy(update=sections))

    def say(self, lines: Iterable[tuple[str, str]]) -> None:
        lines = list(lines)
        warnings = [text for label, text in lines if label == "warning"]
        self.warnings.extend(warnings)
        if warnings and self.is_main:
            keep_warnings(self.folder, warnings)
        print_labelled(self.console, lines)

    def note(self, text: str) -> None:
        self.say([("note", text)])

    def warn(self, text: str) -> None:
        self.say([("warning", text)])
