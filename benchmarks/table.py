"""Run trials, and print a row for each."""

import sys
from dataclasses import replace

from benchmarks.measure import Result, Trial, measure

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


def measure_exp(trial: Trial) -> dict[str, Result]:
    """With gradient checkpointing, and as it comes."""
    frugal = replace(trial, settings={**trial.settings, "model.gradient_checkpointing": True})
    return {label: required(variant, label) for label, variant in [("exp, ckpt", frugal), ("exp", trial)]}


def conclude(ours: dict[str, Result], fastest: Result, lowest_peak_gb: float) -> None:
    for label, result in ours.items():
        speed, memory = fastest.step / result.step, result.peak_gb / lowest_peak_gb
        print(f"=> {label}: {speed:.2f}x as fast as TRL's fastest, in {memory:.2f}x its lowest peak memory", flush=True)
