"""exp's side of a timing, keeping what the run prints: that says which paths it took."""

from contextlib import redirect_stdout
from pathlib import Path

from benchmarks import run_exp
from benchmarks.measure import Trial


def run(trial: Trial) -> list[dict[str, float]]:
    with (Path(trial.folder) / "terminal").open("w", buffering=1) as terminal, redirect_stdout(terminal):
        return run_exp.run(trial)
