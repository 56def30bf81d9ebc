"""`make bench ARGS='--against COMMIT'`: this checkout against an earlier one, taking turns."""

import subprocess
import sys
from pathlib import Path

from benchmarks.measure import Result, Trial, measure
from benchmarks.table import TURNS, spread


def source_at(commit: str, folder: str) -> Path:
    archive = subprocess.run(["git", "archive", commit, "src", "conf"], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return Path(folder) / "src"


def compare(trial: Trial, commit: str) -> None:
    sources = {commit: source_at(commit, trial.folder), "now": None}
    results: dict[str, list[Result]] = {name: [] for name in sources}
    for _ in range(TURNS):
        for name, source in sources.items():
            results[name].append(measure(trial, source=source) or sys.exit(f"{name} ran out of memory"))
    print(f"\n{trial.settings.get('algo', 'grpo')} on {trial.workload}: the median of {TURNS} runs, and their range")
    print("| exp | s/step | Sampling | Update | Peak GB | Reply tokens |\n|---|---|---|---|---|---|")
    for name, runs in results.items():
        parts = ("step", "sampling", "update", "peak_gb", "reply_tokens")
        print(f"| {name} | {' | '.join(spread([getattr(run, part) for run in runs]) for part in parts)} |", flush=True)
