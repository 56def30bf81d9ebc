"""Which checkpoints can be resumed, and which are kept.

A checkpoint counts once it has a seal, which is written last and lists every other file with its size.
"""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from exp.runs.files import last_row, read_json, write_json
from exp.runs.folder import RunFolder

_SEAL = "complete.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    score: float | None  # the held-out reward, if these very weights were evaluated
    data: str  # a fingerprint of the rows that the run reads


def checkpoint_path(checkpoints: Path, step: int) -> Path:
    return checkpoints / f"checkpoint-{step}"


def flush_to_disk(folder: Path) -> None:
    """Or a node that loses power could leave a seal over files that never left its memory."""
    for file in _files(folder):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())


def seal(checkpoints: Path, step: int, score: float | None, data: str) -> None:
    path = checkpoint_path(checkpoints, step)
    sizes = {str(file.relative_to(path)): file.stat().st_size for file in _files(path)}
    write_json(path / _SEAL, {"step": step, "score": score, "data": data, "sizes": sizes})


def sound_checkpoints(checkpoints: Path) -> list[Checkpoint]:
    """Oldest first."""
    seals = {path: read_json(path / _SEAL) for path in _candidates(checkpoints) if _damage(path) is None}
    found = (Checkpoint(path, seal["step"], seal["score"], seal["data"]) for path, seal in seals.items() if seal)
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def latest_checkpoint(checkpoints: Path) -> Checkpoint | None:
    return next(reversed(sound_checkpoints(checkpoints)), None)


def best_checkpoint(checkpoints: Path) -> Checkpoint | None:
    scored = [checkpoint for checkpoint in sound_checkpoints(checkpoints) if checkpoint.score is not None]
    return max(scored, key=lambda checkpoint: checkpoint.score or 0, default=None)


def clear_unsound(checkpoints: Path) -> Iterator[str]:
    """Make way for the same steps to be saved again. Yields a sentence for each checkpoint that is passed over."""
    for path in _candidates(checkpoints):
        if not (path / _SEAL).exists():
            shutil.rmtree(path)
            yield f"{path.name} was not saved to the end, and is discarded"
        elif damage := _damage(path):
            aside = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)
            yield f"{path.name} is damaged ({damage}); it is passed over, and kept as {aside.name}"


def prune(checkpoints: Path, keep_last: int | None, keep_best: bool) -> None:
    if not keep_last:
        return
    best = best_checkpoint(checkpoints) if keep_best else None
    for old in sound_checkpoints(checkpoints)[:-keep_last]:
        if old != best:
            (old.path / _SEAL).unlink()  # first, so that a kill in between leaves nothing that looks damaged
            shutil.rmtree(old.path, ignore_errors=True)


def size_on_disk(folder: Path) -> int:
    return sum(file.lstat().st_size for file in _files(folder))


def _candidates(checkpoints: Path) -> list[Path]:
    return sorted(path for path in checkpoints.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdigit())


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _damage(path: Path) -> str | None:
    try:
        sizes = read_json(path / _SEAL)["sizes"]
    except (ValueError, KeyError, TypeError):
        return f"{_SEAL} can't be read"
    for name, size in sizes.items():
        if not (path / name).is_file():
            return f"{name} is missing"
        if (found := (path / name).stat().st_size) != size:
            return f"{name} has {found} bytes, not {size}"
    return None


def saved_step(folder: RunFolder) -> int:
    """Where the run would go on from. One that makes pairs saves them with every step."""
    if (folder.checkpoints / folder.pairs.name).exists():
        return int(last_row(folder.metrics).get("step", 0))
    checkpoint = latest_checkpoint(folder.checkpoints)
    return checkpoint.step if checkpoint else 0
