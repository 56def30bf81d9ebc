"""Many runs, as one table."""

from pathlib import Path

import pandas as pd

from exp.launch.status import read_statuses, runs_under
from exp.report.overview import NESTED, Overview
from exp.report.selection import select


def compare(*folders: str | Path) -> pd.DataFrame:
    """A row for each run under these folders, or under `outputs`, as `exp ls --json` gives it.

    Nested values get columns such as `scores/rewards/accuracy` and `settings/trainer.learning_rate`.
    """
    statuses = read_statuses(runs_under(map(Path, folders or ["outputs"])))
    if not (rows := [dict(run.row) for run in select(statuses)]):
        return pd.DataFrame(columns=[key for key in Overview.__annotations__ if key not in NESTED])
    return pd.json_normalize(rows, sep="/")
