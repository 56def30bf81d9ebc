"""`python -m exp.run`: compose a run from `conf/` and the command line, and execute it."""

import os
import signal
import sys
from collections.abc import Sequence

from exp.errors import Exit, UserError
from exp.launch.command import Command
from exp.launch.hardware import under_torchrun
from exp.launch.job import work_as_rank
from exp.runs.terminal.text import print_error
from exp.worker.process import end_process, exit_as_error, prepare_libraries, redact_tracebacks


@exit_as_error()
def main(arguments: Sequence[str] | None = None) -> int:
    prepare_libraries()
    arguments = sys.argv[1:] if arguments is None else arguments
    return _as_one_of_several(arguments) if under_torchrun() else _as_parent(arguments)


def _as_parent(arguments: Sequence[str]) -> Exit:
    try:
        return Command(arguments).execute()
    except UserError as error:
        print_error(f"Error: {error}")
        return Exit.BAD_INPUT
    except KeyboardInterrupt:
        return Exit.INTERRUPTED


def _as_one_of_several(arguments: Sequence[str]) -> Exit:
    from exp.launch import torchrun  # imports torch

    if os.environ["RANK"] != "0":
        folder = torchrun.await_folder()
        return work_as_rank(folder).exit if folder else Exit.DONE
    try:
        return _as_parent(arguments)
    finally:
        torchrun.announce_folder(None)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    redact_tracebacks()
    end_process(main(), in_group=under_torchrun())
