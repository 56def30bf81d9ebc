"""`exp branch`: go on from a checkpoint as a new run, or as a sweep of them."""

from collections.abc import Sequence
from pathlib import Path

from exp.errors import Exit
from exp.launch.branching import branch_point
from exp.launch.command import Command
from exp.terminal.text import override

_NOT_INHERITED = ("export.hub_id", "launcher.after")  # or the branch would push over the trunk's model


def branch(run: Path, arguments: Sequence[str]) -> Exit:
    trunk, start = branch_point(run)
    own = ["--config-path", str(trunk.path), override("branch_from", str(start.path))]
    section = trunk.read_config_values()
    cleared = [f"{key}=null" for key in _NOT_INHERITED if section[key.split(".")[0]].get(key.split(".")[1])]
    return Command([*own, *cleared, *arguments]).execute()
