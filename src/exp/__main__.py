"""`exp`, or `python -m exp`: run the subcommand that was typed, and turn its errors into an exit status."""

import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from typing import NoReturn

from exp.cli.arguments import SUBCOMMANDS, parse_arguments
from exp.errors import Exit, UserError
from exp.runs.terminal.text import print_error
from exp.worker.process import end_process, exit_as_error, prepare_libraries, redact_tracebacks


def main(arguments: Sequence[str] | None = None) -> int:
    prepare_libraries()
    name, options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
    if name == "run":  # as a module, which has its own handling of signals and of torchrun
        sys.argv[1:] = options["arguments"]
        runpy.run_module("exp.run", run_name="__main__")
    try:
        with exit_as_error():
            # Only this command's file is imported, so that `exp ls` doesn't wait for torch or Hydra.
            return int(pkgutil.resolve_name(f"exp.cli.{SUBCOMMANDS[name].function}")(**options))
    except UserError as error:
        print_error(f"Error: {error}")
        return Exit.BAD_INPUT
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except BrokenPipeError:  # as in `exp ls | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.DONE


def run_command() -> NoReturn:
    redact_tracebacks()
    end_process(main())


if __name__ == "__main__":
    run_command()
