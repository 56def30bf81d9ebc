"""How a run can end badly, and the exit status of each way."""

from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    INTERRUPTED = 75


def worst(exits: Iterable[Exit]) -> Exit:
    """Of several jobs: a failure before a refusal, and either before an interruption."""
    return min(set(exits) - {Exit.DONE}, default=Exit.DONE)


class UserError(Exception):
    """The user's input is wrong. The message names the setting or file, and the fix; no traceback is shown."""


class _RunEnded(BaseException):
    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message, path)  # both, so that it can be pickled
        self.path = path

    def __str__(self) -> str:
        return str(self.args[0])


class RunFailed(_RunEnded, Exception):
    """From `exp.train`: the run in the folder `path` began, and failed."""


class RunInterrupted(_RunEnded, KeyboardInterrupt):
    """From `exp.train`: the run in the folder `path` was told to stop. It ends a loop over runs, as Ctrl-C would."""


class UserCodeError(Exception):
    """A reward, an environment or a server of the user's failed."""


class LinkError(Exception):
    """A trainer and a sampler lost each other."""


class SaveError(Exception):
    """A checkpoint could not be written."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
