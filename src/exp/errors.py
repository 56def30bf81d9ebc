"""How a run can end badly, and the exit status of each way."""

from collections.abc import Iterable
from enum import IntEnum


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


class UserCodeError(Exception):
    """A reward, an environment or a server of the user's failed."""


class SaveError(Exception):
    """A checkpoint could not be written."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
