"""`exp clean`: free the disk that finished runs' checkpoints take."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from exp.errors import Exit
from exp.launch.claim import owning
from exp.launch.status import runs_under
from exp.runs.checkpoints import best_checkpoint, size_on_disk
from exp.runs.folder import RunFolder
from exp.terminal.text import inert


def clean(folders: Sequence[Path], yes: bool = False) -> Exit:
    sizes = {run: size for run in runs_under(folders) if _is_done(run) and (size := size_on_disk(run.checkpoints))}
    if not sizes:
        print("No finished run has checkpoints.")
        return Exit.DONE
    for run, size in sizes.items():
        best = best_checkpoint(run.checkpoints)
        including = f"  (with {best.path.name}, the best of those evaluated on the way)" if best else ""
        print(inert(f"{_size(size):>10}  {run}/checkpoints{including}"))
    print("These runs keep their final_model/, but can then no longer be given more steps.")
    if not (yes or _confirmed(f"Delete {_size(sum(sizes.values()))}?")):
        print("Nothing was deleted. --yes deletes without asking.")
        return Exit.DONE
    print(f"Freed {_size(sum(size for run, size in sizes.items() if _delete(run)))}.")
    return Exit.DONE


def _is_done(run: RunFolder) -> bool:
    try:
        return run.read_record().get("status") == "finished" and run.final_model.is_dir()
    except (OSError, ValueError):
        return False


def _confirmed(question: str) -> bool:
    try:
        return sys.stdin.isatty() and input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _delete(run: RunFolder) -> bool:
    with owning(run):
        if done := _is_done(run):  # it may have been resumed while we asked
            shutil.rmtree(run.checkpoints.resolve())
    return done


def _size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
