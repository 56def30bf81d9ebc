"""One row for each run, as `exp ls`, `exp.compare` and the report show it. It reads only a run's small files."""

from typing import TypedDict

from exp.config.credentials import mask
from exp.config.flat import Settings
from exp.errors import UserError, first_line
from exp.runs.files import Row, last_row, rows_from
from exp.runs.folder import RunFolder
from exp.runs.metrics import Scalars, headline_of, is_trainer_metric, scalars_of
from exp.runs.record import RunRecord
from exp.runs.warnings import exported_evaluation, warnings_of

NESTED = ("scores", "metrics", "settings")
DAMAGE = (UserError, OSError, ValueError, LookupError, TypeError, AttributeError)  # what reading a damaged run raises


class Overview(TypedDict):
    run: str
    status: str
    error: str | None
    step: int | None
    steps: int | None
    job: str | None
    train_reward: float | None
    measure: str | None  # what the score is
    score: float | None  # on held-out prompts: the exported model's, or else that of the latest evaluation in training
    score_before: float | None
    scores: Scalars  # all figures of the same evaluation
    metrics: Scalars  # the user's own, at the latest training step
    warnings: list[str]
    settings: Settings  # in which the runs differ


def overview(folder: RunFolder, status: str, settings: Settings | None = None) -> Overview:
    try:
        record = folder.read_record()
        return _row(folder, status, record, last_row(folder.metrics), exported_evaluation(folder), settings or {})
    except DAMAGE as error:
        reason = first_line(error).replace(str(folder.path), str(folder))
        return _row(folder, "unreadable", RunRecord(error=reason), {}, {}, settings or {})


def _row(
    folder: RunFolder, status: str, record: RunRecord, latest: Row, evaluation: Row, settings: Settings
) -> Overview:
    before, after = evaluation.get("before"), evaluation.get("after")
    scores = scalars_of(after) if after else _latest_scores(folder) if before else {}
    summary = after or before
    return Overview(
        run=str(folder),
        status=status,
        error=_error(status, record),
        step=latest.get("step"),
        steps=record.steps,
        job=record.job_id,
        train_reward=latest.get("reward"),
        measure=summary and headline_of(summary),
        score=scores.get("reward"),
        score_before=before and before["reward"]["mean"],
        scores=scores,
        metrics=_own_metrics(latest, (summary or {}).get("rewards", {})),
        warnings=warnings_of(folder, evaluation),
        settings=settings,
    )


def _error(status: str, record: RunRecord) -> str | None:
    if status == "failed" and record.slurm and not record.error:
        return f"Its job ended before the run could say why, as when it runs out of memory. See {record.slurm.log}"
    return str(mask(record.error)) if record.error and status in ("failed", "unreadable") else None


def _latest_scores(folder: RunFolder) -> Scalars:
    steps = folder.evaluated_steps()
    row = next(rows_from(folder.metrics, steps[-1]), {}) if steps else {}
    return {name.removeprefix("eval/"): value for name, value in row.items() if name.startswith("eval/")}


def _own_metrics(latest: Row, rewards: Row) -> Scalars:
    """Only a step that samples calls the user's code."""
    if latest.get("reward") is None:
        return {}
    return {name: value for name, value in latest.items() if not is_trainer_metric(name, rewards)}
