"""Run trials in turns, and print what they measured."""

import statistics
import sys
from collections.abc import Mapping
from dataclasses import replace

from benchmarks.measure import Result, Trial, measure

OURS, TURNS = "exp", 3
HEADER = (
    f"{'':<34}{'s/step':>8}{'sampling':>10}{'reward':>8}{'update':>8}{'reply tokens':>14}{'a second':>10}{'peak GB':>9}"
)
TABLE_HEADER = (
    "| Workload | Trainer | Turns | s/step | Sampling | Update | Reply tokens | Peak GB | exp's speed-up |\n"
    "|---|---|---|---|---|---|---|---|---|"
)


def required(trial: Trial, label: str) -> Result:
    result = measure(trial) or sys.exit(f"{label} ran out of memory")
    seconds = f"{result.step:>8.2f}{result.sampling:>10.2f}{result.reward:>8.2f}{result.update:>8.2f}"
    tokens = f"{result.reply_tokens:>14.0f}{result.reply_tokens / result.step:>10.1f}"
    print(f"{label:<34}{seconds}{tokens}{result.peak_gb:>9.2f}", flush=True)
    return result


def in_turns(part: str, trials: Mapping[str, tuple[Trial, int]]) -> list[str]:
    """Rows of the table, from so many turns of each. A ratio is taken within a turn, so a slow spell slows both."""
    results: dict[str, list[Result]] = {name: [] for name in trials}
    for turn in range(max(turns for _, turns in trials.values())):
        for name, (trial, turns) in trials.items():
            if turn < turns:
                results[name].append(required(trial, name))
    ours = results.pop(OURS)
    return [_row(part, name, runs, ours) for name, runs in {OURS: ours, **results}.items() if runs]


def _row(part: str, name: str, runs: list[Result], ours: list[Result]) -> str:
    def median(figure: str) -> float:
        return float(statistics.median(getattr(run, figure) for run in runs))

    tokens = f"{median('reply_tokens'):.0f}{' (other replies)' if any(run.other_replies for run in runs) else ''}"
    speed_up = "" if name == OURS else spread([run.step / our.step for run, our in zip(runs, ours, strict=False)])
    seconds = [spread([run.step for run in runs]), f"{median('sampling'):.1f}", f"{median('update'):.1f}"]
    cells = [f"`{part}`", name, str(len(runs)), *seconds, tokens, f"{median('peak_gb'):.2f}", speed_up]
    return f"| {' | '.join(cells)} |"


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def scaling(ours: Trial) -> None:
    print(HEADER)
    for prompts in (2, 6, 20):
        required(replace(ours, prompts=prompts), f"{prompts} prompts")
        ours.forget_replies()
