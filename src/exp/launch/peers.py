"""Under the user's own torchrun, rank 0 makes the run and tells the other ranks where it is."""

import functools
import os
from pathlib import Path

import torch.distributed

from exp.runs.folder import RunFolder

_KEY = f"exp/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/folder"


@functools.cache
def _store() -> torch.distributed.Store:
    store: torch.distributed.Store = next(torch.distributed.rendezvous("env://"))[0]
    return store


def announce(folder: RunFolder | None) -> None:
    """None says that there is nothing to run. Only the first announcement counts."""
    _store().compare_set(_KEY, "", str(folder.path) if folder else "-")


def await_folder() -> RunFolder | None:
    announced = os.fsdecode(_store().get(_KEY))
    return None if announced == "-" else RunFolder(Path(announced))
