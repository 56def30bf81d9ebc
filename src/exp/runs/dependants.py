"""Which checkpoints other runs still need, as their model, a reward, an ingredient or an adapter's base.

A run leaves a note beside each checkpoint that it names. Runs of earlier releases left none, so those nearby are read.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from exp.errors import UserError
from exp.progress import made_progress
from exp.run_paths import FINAL_MODEL, RUN_FILE
from exp.runs.files import read_json, write_atomically
from exp.runs.folder import RunFolder

_NOTE = ".used-by-"


def announce_use(folder: RunFolder) -> None:
    """Once the run's config is written. No note can be left among someone else's files, if they are read-only."""
    name = _NOTE + hashlib.sha256(os.fsencode(folder.path)).hexdigest()[:16]
    for checkpoint in _checkpoints_needed_by(folder):
        with suppress(OSError):
            write_atomically(checkpoint.with_name(name), str(folder.path))


def notes(folder: RunFolder) -> list[Path]:
    return list(folder.checkpoints.glob(f"{_NOTE}*"))


def runs_near(folder: RunFolder) -> list[RunFolder]:
    """Those in the same output folder, sweeps' jobs included."""
    root = folder.path.parent.parent if (folder.path.parent / "sweep.json").exists() else folder.path.parent
    return [RunFolder(file.parent) for depth in ("*", "*/*") for file in root.glob(f"{depth}/{RUN_FILE}")]


def needs_of(runs: Iterable[RunFolder]) -> dict[RunFolder, set[Path]]:
    """The checkpoints that each of these runs needs, for those that need any."""
    return {run: needs for run in dict.fromkeys(runs) if (needs := _checkpoints_needed_by(run))}


def needed_checkpoints(folder: RunFolder, known: dict[RunFolder, set[Path]]) -> dict[Path, RunFolder]:
    """Those of this run, each with a run that needs it: one of `known`, or one that left a note."""
    needs = known | needs_of(_authors_of_notes(folder))
    return {
        checkpoint: run
        for checkpoint in folder.checkpoints.glob("checkpoint-*")
        for run, paths in needs.items()
        if run != folder and any(_is_same(path, checkpoint) for path in paths)
    }


def _authors_of_notes(folder: RunFolder) -> Iterator[RunFolder]:
    for note in notes(folder):
        with suppress(OSError, ValueError):  # another user's may be closed to us
            yield RunFolder(Path(note.read_text(encoding="utf-8")))


def _is_same(named: Path, checkpoint: Path) -> bool:
    """After a project is moved, its runs still name the old place."""
    return named == checkpoint.resolve() or (named.parts[-3:] == checkpoint.parts[-3:] and not os.path.lexists(named))


def _checkpoints_needed_by(run: RunFolder) -> set[Path]:
    """A finished run needs only the base of its final adapter, which in earlier releases could be a checkpoint."""
    made_progress()
    named = [run.final_model]
    with suppress(OSError, UserError):
        if not _is_finished(run):
            named += _paths_in(run.read_config_values())
    named += [base for path in named for model in (path, path / FINAL_MODEL) for base in _adapter_base(model)]
    places = (Path(os.path.realpath(path)) for path in named)
    return {part for place in places for part in (place, place.parent) if part.name.startswith("checkpoint-")}


def _is_finished(run: RunFolder) -> bool:
    try:
        return run.read_record().get("status") == "finished"
    except ValueError:
        return False


def _adapter_base(model: Path) -> list[Path]:
    try:
        return list(_paths_in(read_json(model / "adapter_config.json").get("base_model_name_or_path")))
    except (OSError, ValueError):
        return []


def _paths_in(value: Any) -> Iterator[Path]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item)
    elif isinstance(value, str) and value.startswith("/") and "\0" not in value:
        yield Path(value)
