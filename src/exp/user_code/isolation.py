"""Keep what the user's code does to the process's global state away from training and from other code.

That is the working directory, torch's settings, and the global random generators. It guards against accidents and is no
sandbox: the code has the user's permissions, and shares the process's modules.
"""

import os
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from exp.errors import UserError
from exp.user_code.calls import exits_as_errors


def _working_directory() -> str | None:
    with suppress(FileNotFoundError):  # it was a temporary one
        return os.getcwd()  # noqa: PTH109
    return None


def _change_directory(path: str | None) -> None:
    with suppress(FileNotFoundError):
        os.chdir(path or "")


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)  # any other value slows every operation


def _current_gpu() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # asking would start CUDA


_SETTINGS: dict[Callable[[], Any], Callable[[Any], Any]] = {  # how each is read, and how it is written
    _working_directory: _change_directory,
    _current_gpu: torch.cuda.set_device,
    torch.is_grad_enabled: torch.set_grad_enabled,
    torch.get_default_dtype: torch.set_default_dtype,
    torch.get_default_device: _set_default_device,
    torch.get_num_threads: torch.set_num_threads,
}


class OwnSettings:
    """What one reward or environment has changed. That is in force whenever it runs, and at no other time."""

    def __init__(self) -> None:
        self._changed: dict[Callable[[], Any], Any] = {}

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    @contextmanager
    def applied(self) -> Iterator[None]:
        ours = {read: read() for read in _SETTINGS}
        try:
            _write(self._changed)
            yield
        finally:
            self._changed = {read: value for read in _SETTINGS if (value := read()) != ours[read]}
            _write({read: ours[read] for read in self._changed})

    @contextmanager
    def applied_beside_sampler(self) -> Iterator[None]:
        """For code in other threads. torch's settings would reach the sampler, so only the directory is applied."""
        ours = {read: read() for read in _SETTINGS}
        directory = {read: value for read, value in self._changed.items() if read is _working_directory}
        try:
            _write(directory)
            yield
        finally:
            changed = {read: value for read in _SETTINGS if (value := read()) != ours[read]}
            self._changed |= changed
            _write({read: ours[read] for read in changed})


def _write(values: Mapping[Callable[[], Any], Any]) -> None:
    for read, value in values.items():
        _SETTINGS[read](value)


@contextmanager
def own_random_numbers(seed_key: object = None, only_torch: bool = False) -> Iterator[None]:
    """Inside, the global generators follow from the run's seed and `seed_key`. Afterwards they are as before.

    With no `seed_key` they go on from where they are. Training draws from torch's alone, so one part of a run may be
    left Python's and NumPy's, which checkpoints save.
    """
    seed = random.Random(f"{torch.initial_seed()} {seed_key!r}").getrandbits(32)
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(gpus))
        if not only_torch:
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
        if seed_key is not None:
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
            if not only_torch:
                random.seed(seed)
                np.random.seed(seed)
        yield


@contextmanager
def loading(name: str, settings: OwnSettings | None = None) -> Iterator[None]:
    """Around a constructor, or the reading of a dataset. `torch.manual_seed` there would decide the new adapter."""
    settings = settings or OwnSettings()
    with exits_as_errors(name, UserError), settings.applied(), own_random_numbers(only_torch=True):
        yield
