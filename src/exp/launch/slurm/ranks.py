"""`python -m exp.launch.slurm.ranks RUN NODE ADDRESS PORT`: torchrun on one node, inside `launcher.wrapper`."""

import sys
from pathlib import Path

from exp.errors import Exit
from exp.launch.torchrun import Meeting, run_ranks
from exp.runs.folder import RunFolder
from exp.runs.outcome import correct_failure


def main(path: str, node: str, address: str, port: str) -> Exit:
    folder = RunFolder(Path(path))
    hardware = folder.read_config_values()["hardware"]
    meeting = Meeting(hardware["nodes"], int(node), address, int(port)) if hardware["nodes"] > 1 else None
    outcome = run_ranks(folder, hardware["processes"], meeting)
    if outcome.exit == Exit.FAILED:
        correct_failure(folder, outcome)
    return outcome.exit


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
