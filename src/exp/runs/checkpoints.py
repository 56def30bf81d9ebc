"""Which checkpoints can be resumed. One counts only after every rank has written its part."""

from dataclasses import dataclass
from pathlib import Path

from exp.runs.files import Row, read_json, write_json

_SEAL = "complete.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    state: Row  # what the algorithm keeps beside the trainer's own files


def seal(checkpoints: Path, step: int, state: Row) -> None:
    write_json(checkpoints / f"checkpoint-{step}" / _SEAL, {"step": step, "state": state})


def latest_checkpoint(checkpoints: Path) -> Checkpoint | None:
    sealed = [Checkpoint(file.parent, **read_json(file)) for file in checkpoints.glob(f"checkpoint-*/{_SEAL}")]
    return max(sealed, key=lambda checkpoint: checkpoint.step, default=None)


def unsealed(checkpoints: Path) -> list[Path]:
    return sorted(path for path in checkpoints.glob("checkpoint-*") if not (path / _SEAL).exists())
