"""A run changes global state freely, since on the command line the process is its own. From Python it is not."""

import gc
import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any

from hydra.version import VersionBase

from exp.patching import environment, replaced
from exp.worker.process import prepare_libraries


@contextmanager
def restoring_global_state() -> Iterator[None]:
    with environment(os.environ), chdir(Path.cwd()), ExitStack() as undo:
        prepare_libraries()
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        undo.callback(logging.disable, logging.root.manager.disable)
        hydra = VersionBase.instance()  # which Hydra sets to 1.1 when it is first asked
        undo.enter_context(replaced(hydra, "version_base", hydra.version_base))
        if not gc.get_freeze_count():
            undo.callback(gc.unfreeze)  # or the caller's objects would never be collected
        _keep_random_state(undo)
        _keep_torch_settings(undo)
        yield


def _keep_random_state(undo: ExitStack) -> None:
    import numpy as np
    import torch

    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    # Asking a GPU for its state would start CUDA, which takes memory from the ranks.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    undo.enter_context(torch.random.fork_rng(gpus))


def _keep_torch_settings(undo: ExitStack) -> None:
    import torch

    undo.callback(torch.set_num_threads, torch.get_num_threads())
    undo.callback(
        torch.use_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    undo.callback(setattr, torch.backends, "fp32_precision", torch.backends.fp32_precision)  # type: ignore[attr-defined]
    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float32)
    undo.enter_context(torch.enable_grad())


@contextmanager
def fresh_accelerate() -> Iterator[None]:
    """accelerate chooses a device and a precision once for each process, and refuses others later."""
    earlier = [(state, dict(state)) for state in _accelerate_states()]
    for state, _ in earlier:
        state.clear()
    try:
        yield
    finally:
        for state in _accelerate_states():
            state.clear()
        for state, values in earlier:
            state.update(values)


def _accelerate_states() -> list[dict[str, Any]]:
    """All instances of each class share their attributes. Making one would set up a state that isn't yet."""
    from accelerate.state import AcceleratorState, GradientState, PartialState

    kinds = (AcceleratorState, GradientState, PartialState)
    return [_shared_attributes(kind) for kind in kinds if kind.initialized.fget(kind)]


def _shared_attributes(kind: Any) -> dict[str, Any]:
    """AcceleratorState also claims to be set up when only PartialState is, and then fails halfway through."""
    instance = kind.__new__(kind)
    try:
        instance.__init__()
    except ValueError:
        vars(instance).clear()  # as they were
    return vars(instance)


@contextmanager
def without_library_noise() -> Iterator[None]:
    from transformers.utils import logging as library

    with ExitStack() as undo:
        undo.callback(library.set_verbosity, library.get_verbosity())
        library.set_verbosity_error()
        if library.is_progress_bar_enabled():
            undo.callback(library.enable_progress_bar)
            library.disable_progress_bar()
        yield
