"""Which run a path belongs to."""

from pathlib import Path

RUN_FILE = "run.json"
FINAL_MODEL = "final_model"


def is_run(folder: Path) -> bool:
    return (folder / RUN_FILE).exists()


def owning_run(path: Path) -> Path | None:
    """The nearest run's folder at or above `path`, which need not exist. Links are not resolved."""
    return next(filter(is_run, (path, *path.parents)), None)
