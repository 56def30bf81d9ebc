"""End a rank's process without Python's teardown.

gloo's threads outlive their process group. One that frees a tensor while Python is shutting down aborts the process,
which would turn a finished run into a failed one.
"""

import gc
import io
import os
from contextlib import suppress
from typing import NoReturn

from exp.private import run_exit_handlers


def exit_without_teardown(status: int) -> NoReturn:
    """Exit handlers still run, and files that the user's code left open are still written."""
    run_exit_handlers()
    gc.unfreeze()
    for thing in gc.get_objects():
        if type(thing) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):  # closed, or its reader is gone
                thing.flush()
    os._exit(status)
