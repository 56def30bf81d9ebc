"""Put a new `final_model/` in place. The old one stays until the new one is whole and on the same disk."""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from exp.runs.checkpoints import flush_to_disk
from exp.runs.files import flush, needing_room
from exp.runs.folder import RunFolder

# What one export has and another may lack.
_WEIGHTS = ("adapter_*", "model*.safetensors", "model.safetensors.index.json", "config.json", "generation_config.json")
_WORKING_DIRECTORY, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE


def draft_of(final: Path) -> Path:
    return final.with_name(f".{final.name}.draft")


@contextmanager
def drafting(folder: RunFolder) -> Iterator[Path]:
    """For rank 0. Yields the place to write the model to, and publishes it unless that fails."""
    draft = draft_of(folder.final_model)
    _remove(draft)
    try:
        with needing_room(f"{folder}/{folder.final_model.name}"):
            yield draft
            publish(draft, folder.final_model)
    finally:
        _remove(draft)


def publish(staged: Path, final: Path) -> None:
    """A `final_model/` that exists is complete."""
    (staged / "training_args.bin").unlink(missing_ok=True)  # a pickle, and config.yaml says the same
    recover(final)
    draft, old = draft_of(final), _old(final)
    if staged != draft:
        _remove(draft)
        shutil.move(staged, draft)
    flush_to_disk(draft)
    if not os.path.lexists(final):
        draft.rename(final)
    elif _exchange(draft, final):
        draft.rename(old)
    else:
        final.rename(old)
        try:
            draft.rename(final)
        except BaseException:
            old.rename(final)
            raise
    flush(final.parent)
    recover(final)


def recover(final: Path) -> None:
    """Finish or undo a replacement. Files that someone added to the old model are kept, beside the new one."""
    if not os.path.lexists(old := _old(final)):
        return
    if not os.path.lexists(final):
        old.rename(final)
        return
    for file in [] if old.is_symlink() else list(old.iterdir()):
        if (final / file.name).exists() or any(map(file.match, _WEIGHTS)):
            _remove(file)
    if old.is_symlink() or not any(old.iterdir()):
        _remove(old)
    else:
        old.rename(final.with_name(f"{final.name}.additions-{datetime.now():%Y-%m-%d_%H-%M-%S}"))


def _old(final: Path) -> Path:
    return final.with_name(f"{final.name}.old-export")


def _exchange(one: Path, other: Path) -> bool:
    """Swap two names in one step, which Linux can do on local disks."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(_WORKING_DIRECTORY, bytes(one), _WORKING_DIRECTORY, bytes(other), _EXCHANGE) == 0)


def _remove(path: Path) -> None:
    """Of a link, only the link."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
