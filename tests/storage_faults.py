"""Faults of disks and of numbers, for runs to meet."""

import errno
import os
from pathlib import Path

import torch

from user_rewards import varied


def flip(file, place=None, bit=1):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 if place is None else place] ^= bit
    file.write_bytes(content)


def contents(folder, *patterns):
    return {file: file.read_bytes() for pattern in patterns for file in folder.glob(pattern) if file.is_file()}


def logs(run):
    return contents(run, "*.jsonl", "eval.json", "evals/*", "tensorboard/*")


def fails_at(completion_ids, trainer_state, **kwargs):
    """Once so many steps are done as the environment says. After the last, only the evaluation calls it."""
    if trainer_state.global_step == int(os.environ.get("FAIL_AT", -1)):
        raise ValueError("the judge is offline")
    return varied(completion_ids)


HOOKS = {}  # by the steps done, what happens once as the next reward is computed


def hooked(completion_ids, trainer_state, **kwargs):
    HOOKS.pop(trainer_state.global_step, lambda: None)()
    print("chatter for the rank's log")
    return varied(completion_ids)


def spoils_a_gradient(batch):
    """A finite loss. Once the file that the environment names exists, its gradient is NaN on the last rank alone."""
    is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    losses = -batch.log_probs * batch.advantages
    if losses.requires_grad and is_last and Path(os.environ["SPOIL_ONCE"]).exists():
        losses.register_hook(lambda gradient: gradient * torch.nan)
    return losses


def no_room(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
