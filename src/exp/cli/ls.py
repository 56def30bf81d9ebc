"""`exp ls`: every run's true status, progress and score, and why it failed or what it warned of."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from exp.errors import Exit
from exp.launch.slurm.queue import read_queue
from exp.launch.status import ACTIVE, readable_record, runs_under, true_status
from exp.report.overview import Overview, overview
from exp.report.selection import Condition, Selected, select
from exp.report.settings import describe_settings, format_setting
from exp.runs.files import encode
from exp.runs.folder import RunFolder
from exp.runs.terminal.text import format_figure, inert_cells, print_error

_ALWAYS_SHOWN = ("run", "status", "step", "reward", "held-out", "job", "score", "train_reward", "error", "warnings")
_LONGEST_SETTINGS, _LONGEST_NOTE = 80, 140


def main(folders: Sequence[Path], sort: str | None, reverse: bool, where: Sequence[str], json: bool) -> Exit:
    conditions, statuses = [Condition.parse(text) for text in where], _statuses(runs_under(folders))
    if sort or conditions or json:
        runs = select(statuses, conditions, sort, reverse)
    else:  # reading the configs would take most of the time
        runs = [Selected(overview(folder, status), {}) for folder, status in statuses.items()][:: -1 if reverse else 1]
    if json:
        print(encode([run.row for run in runs], indent=2).decode(), end="")
    elif runs:
        _print_table([_cells(run) for run in runs])
    else:
        print("No run meets those conditions." if statuses else "No runs.")
    if sort in ("score", "held-out") and len(measures := {run.row["measure"] for run in runs} - {None}) > 1:
        kinds = ", ".join(sorted(map(str, measures)))
        print_error(f"These scores are of different kinds ({kinds}). To keep one: --where measure=KIND")
    return Exit.DONE


def _statuses(folders: Sequence[RunFolder]) -> dict[RunFolder, str]:
    records = {folder: readable_record(folder) for folder in folders}
    queue = read_queue(record for record in records.values() if not record.is_finished)
    if queue is None and any(record.slurm and record.status in ACTIVE for record in records.values()):
        print_error("squeue doesn't answer, so a run shown as queued may have lost its job.")
    return {folder: true_status(folder, record, queue) for folder, record in records.items()}


def _cells(run: Selected) -> dict[str, str]:
    row, named = run.row, {key: value for key, value in run.values.items() if key not in _ALWAYS_SHOWN}
    before, score = (None if value is None else format_figure(value) for value in (row["score_before"], row["score"]))
    settings = {key: value for key, value in row["settings"].items() if key not in named}
    return {
        "run": row["run"],
        "status": row["status"],
        "step": f"{row['step'] or 0}/{row['steps']}" if row["steps"] else str(row["step"] or "-"),
        "reward": format_figure(row["train_reward"]),
        "held-out": f"{before} -> {score or '-'}" if before else score or "-",
        "job": row["job"] or "-",
        **{key: _shortened(_shown(value), _LONGEST_SETTINGS) for key, value in named.items()},
        "settings": _shortened(describe_settings(settings), _LONGEST_SETTINGS),
        "notes": _shortened(_note(row), _LONGEST_NOTE),
    }


def _shown(value: Any) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else format_setting(value)


def _note(row: Overview) -> str:
    if row["error"] or not row["warnings"]:
        return " ".join((row["error"] or "").split("\nThe traceback")[0].split())
    count, starts = len(row["warnings"]), (re.split(r"[.:] ", text)[0] for text in row["warnings"])
    return f"{'warning' if count == 1 else f'{count} warnings'}: {'; '.join(starts)}"


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def _print_table(rows: Sequence[dict[str, str]]) -> None:
    """Laid out by hand, since rich takes a second for a thousand rows. An empty column is left out."""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = inert_cells([names, *([row[name].replace("\n", "\\n") for name in names] for row in rows)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))
