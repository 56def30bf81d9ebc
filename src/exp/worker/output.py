"""Send everything that libraries print to a log file, and keep the terminal for our own lines."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import TextIO


@contextmanager
def output_to(log: Path) -> Iterator[TextIO]:
    """Yield the real standard output. The descriptors are redirected too, since NCCL and gloo write from C++."""
    _flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with (
        log.open("a", buffering=1, encoding="utf-8", errors="backslashreplace") as file,
        os.fdopen(os.dup(1), "w", buffering=1, errors="replace") as terminal,
    ):
        for descriptor in saved:
            os.dup2(file.fileno(), descriptor)
        try:
            # Log handlers made in here keep their stream, so it must be one that outlives the file.
            with redirect_stdout(sys.__stderr__), redirect_stderr(sys.__stderr__):
                yield terminal
        finally:
            _flush()
            for descriptor, original in saved.items():
                os.dup2(original, descriptor)
                os.close(original)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
