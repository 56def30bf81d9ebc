"""Links between runs: those that a run starts from or is scored by, and those that still need its checkpoints.

A run leaves a note among the checkpoints of each run that it names. A note may be missing, so neighbours are read too.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from exp.config.flat import value_of, with_value
from exp.config.run_paths import FINAL_MODEL, FORMER_MODEL, RUN_FILE, SWEEP_FILE, is_run, owning_run
from exp.config.schema import RunConfig
from exp.errors import UserError
from exp.progress import made_progress
from exp.runs.files import read_json, write_atomically
from exp.runs.final_model import former_models
from exp.runs.folder import RunFolder

_NOTE = ".used-by-"


def run_that_exported(path: object) -> RunFolder | None:
    """The run whose final model this setting names."""
    if not (isinstance(path, str) and Path(path).is_absolute()):
        return None
    run = owning_run(Path(path))
    return RunFolder(run) if run and Path(path) in (run, run / FINAL_MODEL) else None


def run_that_trained(path: str) -> RunFolder | None:
    """The run whose final model, former final model or checkpoint this is."""
    run = owning_run(Path(path))
    is_checkpoint = run and Path(path).parent == RunFolder(run).checkpoints
    is_former = run and Path(path) in former_models(RunFolder(run))
    return run_that_exported(str(run) if is_checkpoint or is_former else path)


def source_steps(config: RunConfig) -> dict[str, int | None]:
    keys = ["model.path", *(f"reward.{name}.path" for name in config.reward), "algo.teacher"]
    return {key: run.read_record().steps for key in keys if (run := run_that_exported(value_of(config, key)))}


def check_same_sources(folder: RunFolder, config: RunConfig) -> None:
    """A run that is trained on replaces its final model."""
    then = folder.read_record().source_steps
    for key, steps in source_steps(config).items():
        if then.get(key, steps) != steps:
            raise UserError(
                f"{key} had been trained for {then[key]} steps when this run began, and now for {steps}. "
                f"Set {key} to the {FORMER_MODEL}N/ in that run's folder that it began with, or give another run_dir."
            )


def is_merged_in_float32(path: str) -> bool:
    """Whether this final model of a run, or former one, is an adapter merged into float32 weights."""
    if not (run := run_that_trained(path)):
        return False
    model = run.final_model if Path(path) == run.path else Path(path)
    is_whole = not (model / "adapter_config.json").exists()
    is_float32 = is_whole and read_json(model / "config.json").get("dtype") == "float32"
    return is_float32 and bool(run.read_config_values()["model"].get("lora"))


def with_merged_precision(config: RunConfig) -> RunConfig:
    """16 bits would round a small adapter away that was merged in float32. On a CPU, `auto` rounds no weight."""
    if config.model.dtype == "auto" and config.hardware.device == "cpu" and config.hardware.bf16:
        return with_value(config, "export.merge_dtype", "float32")
    is_open = config.model.dtype == "auto" and config.hardware.device == "cuda"
    if not is_open or config.dataset.rules.rounds_merged_adapter or not is_merged_in_float32(config.model.path):
        return config
    return with_value(config, "model.dtype", "float32")


def precision_changes(config: RunConfig, bytes_per_number: int) -> list[tuple[str, str]]:
    """Lines for the plan of a run that computes with so many bytes."""
    if (bytes_per_number == 4 and config.hardware.device == "cpu") or not is_merged_in_float32(config.model.path):
        return []
    risk = "model.path has its adapter merged in float32, and 16 bits round a small one away"
    if bytes_per_number == 4:
        return [("note", f"{risk}, so the run is in float32")]
    return [("warning", f"{risk}. To keep it: model.dtype=float32")]


def announce_use(folder: RunFolder) -> None:
    """Leave a note beside each checkpoint that this run's saved config names, unless that folder is read-only."""
    name = _NOTE + hashlib.sha256(os.fsencode(folder.path)).hexdigest()[:16]
    is_soup = "runs" in folder.read_saved_config().get("algo", {})  # which leaves the runs that it names as they are
    for model in _checkpoints_needed_by(folder):
        if is_soup and model.name == FINAL_MODEL:
            continue
        place = RunFolder(model.parent).checkpoints if model.name.startswith(FINAL_MODEL) else model.parent
        with suppress(OSError):
            write_atomically(place / name, str(folder.path))


def notes(folder: RunFolder) -> list[Path]:
    return list(folder.checkpoints.glob(f"{_NOTE}*"))


def neighbouring_runs(folder: RunFolder) -> list[RunFolder]:
    """The runs in the same output folder, sweeps' jobs included."""
    root = folder.path.parent.parent if (folder.path.parent / SWEEP_FILE).exists() else folder.path.parent
    return [RunFolder(file.parent) for depth in ("*", "*/*") for file in root.glob(f"{depth}/{RUN_FILE}")]


def needs_of(runs: Iterable[RunFolder]) -> dict[RunFolder, set[Path]]:
    """The checkpoints that each of these runs needs, for those that need any."""
    return {run: needs for run in dict.fromkeys(runs) if (needs := _checkpoints_needed_by(run))}


def needed_checkpoints(folder: RunFolder, known: dict[RunFolder, set[Path]]) -> dict[Path, RunFolder]:
    """This run's checkpoints that are in use, each with its user: one of `known`, or one that left a note."""
    needs = known | needs_of(_authors_of_notes(folder))
    named_as = {checkpoint: [checkpoint] for checkpoint in folder.checkpoints.glob("checkpoint-*")}
    named_as |= {former: [former, folder.final_model] for former in former_models(folder)}  # it may have begun on one
    return {
        model: run
        for model, names in named_as.items()
        for run, paths in needs.items()
        if run != folder and any(_is_same(path, name) for path in paths for name in names)
    }


def _authors_of_notes(folder: RunFolder) -> Iterator[RunFolder]:
    for note in notes(folder):
        with suppress(OSError, ValueError):  # another user's may be closed to us
            yield RunFolder(Path(note.read_text(encoding="utf-8")))


def _is_same(named: Path, checkpoint: Path) -> bool:
    """After a project is moved, its runs still name the old place."""
    return named == checkpoint.resolve() or (named.parts[-3:] == checkpoint.parts[-3:] and not os.path.lexists(named))


def _checkpoints_needed_by(run: RunFolder) -> set[Path]:
    """A finished run needs only the base of its final adapter, which may be a checkpoint."""
    made_progress()
    named = [run.final_model]
    with suppress(OSError, UserError):
        if not _is_finished(run):
            named += _paths_in(run.read_config_values())
    named += [base for path in named for model in (path, path / FINAL_MODEL) for base in _adapter_base(model)]
    places = (Path(os.path.realpath(path)) for path in named)
    parts = (part for place in places for part in (place / FINAL_MODEL if is_run(place) else place, place.parent))
    return {part for part in parts if part.name.startswith(("checkpoint-", FINAL_MODEL))} - {run.final_model.resolve()}


def _is_finished(run: RunFolder) -> bool:
    try:
        return run.read_record().is_finished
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
