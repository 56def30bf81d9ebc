"""Run trials, and print a row for each."""

import statistics
import sys
from dataclasses import replace

from benchmarks.measure import Result, Trial, measure

TURNS = 3
HEADER = (
    f"{'':<34}{'s/step':>8}{'sampling':>10}{'reward':>8}{'update':>8}{'reply tokens':>14}{'a second':>10}{'peak GB':>9}"
)


def show(label: str, result: Result | None) -> None:
    if result is None:
        print(f"{label:<34}out of memory", flush=True)
        return
    seconds = f"{result.step:>8.2f}{result.sampling:>10.2f}{result.reward:>8.2f}{result.update:>8.2f}"
    tokens = f"{result.reply_tokens:>14.0f}{result.reply_tokens / result.step:>10.1f}"
    print(f"{label:<34}{seconds}{tokens}{result.peak_gb:>9.2f}", flush=True)


def required(trial: Trial, label: str, python: str = sys.executable) -> Result:
    result = measure(trial, python)
    show(label, result)
    return result or sys.exit(1)


def compare_in_turns(
    ours: Trial, theirs: Trial, lowest_peak_gb: float, python: str = sys.executable, with_ckpt: bool = True
) -> None:
    """`theirs` is TRL at its fastest. Each ratio is taken within a turn, so that a slow spell slows both sides."""
    frugal = replace(ours, settings={**ours.settings, "model.gradient_checkpointing": True})
    trials = {"exp, ckpt": (frugal, sys.executable)} if with_ckpt else {}
    trials |= {"exp": (ours, sys.executable), "TRL": (theirs, python)}
    turns = [{name: required(trial, name, runs) for name, (trial, runs) in trials.items()} for _ in range(TURNS)]
    print(f"=> the median of {TURNS} turns, and their range. TRL's lowest peak is {lowest_peak_gb:.2f} GB.")
    print("| Trainer | s/step | Sampling | Update | Peak GB | Speed | Memory |\n|---|---|---|---|---|---|---|")
    for name in trials:
        runs = [turn[name] for turn in turns]
        parts = [statistics.median(getattr(run, part) for run in runs) for part in ("step", "sampling", "update")]
        peak = statistics.median(run.peak_gb for run in runs)
        speed = spread([turn["TRL"].step / turn[name].step for turn in turns])
        memory = spread([run.peak_gb / lowest_peak_gb for run in runs])
        print("|", " | ".join([name, *(f"{part:.1f}" for part in parts), f"{peak:.2f}", speed, memory]), "|")


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
