"""A job of a search stops by itself after a share of its steps, evaluated and saved."""

import math

from exp.runs.branch import Branch
from exp.runs.checkpoints import saved_step
from exp.runs.folder import RunFolder


def step_to_pause_at(folder: RunFolder, steps: int) -> int | None:
    """A branch counts the steps that are its own."""
    share, first = folder.read_record().get("pause_at"), branch.step if (branch := Branch.of(folder)) else 0
    return first + math.ceil(round(share * (steps - first), 6)) if share else None


def paused_step(folder: RunFolder) -> int | None:
    """The record is written before the checkpoint, so it alone proves nothing."""
    step = folder.read_record().get("paused_step")
    return step if step and step == saved_step(folder) else None
