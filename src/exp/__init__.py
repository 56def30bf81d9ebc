"""RL post-training of language models. docs/extending.md states the public API, and CONTRIBUTING.md is the map."""

import importlib
from typing import TYPE_CHECKING, Any

from exp.errors import RunFailed, RunInterrupted, UserError

if TYPE_CHECKING:
    from exp.api.comparison import compare
    from exp.api.run import Run, load
    from exp.api.training import train

__all__ = ["Run", "RunFailed", "RunInterrupted", "UserError", "compare", "load", "train"]

# Imported on first use, since every command and every rank imports this file.
_HOMES = {"Run": "exp.api.run", "compare": "exp.api.comparison", "load": "exp.api.run", "train": "exp.api.training"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'exp' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
