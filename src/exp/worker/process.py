"""Set up a rank's process before the large libraries are imported, send their output to a log, and end it."""

import ctypes
import gc
import io
import logging
import os
import platform
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn, TextIO

from exp.config.schema import HardwareConfig
from exp.errors import UserCodeError
from exp.patching import replaced
from exp.private import run_exit_handlers
from exp.runs.scrubbing import scrubbed
from exp.runs.terminal.text import forgiving, print_error

exit_now = os._exit

_TIME_TO_EXIT = 600  # seconds for the user's exit handlers and threads
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # of glibc's mallopt
_guards: list[tuple[int, Callable[[str], None]]] = []  # each with the process that it guards


def prepare_libraries() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # the hub's client reads it once, on import
    # torch's threads spin for milliseconds after each operation. If another program has a core, that makes sampling
    # 20 times as slow. It is read once, when torch is imported.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    # On some CPUs it warns, in every run, of a missing 4-bit kernel that `models/policy.py` turns off.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def prepare_environment(hardware: HardwareConfig) -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if hardware.device == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
        tune_cpu_memory()
    else:
        os.environ.pop("DS_ACCELERATOR", None)  # an earlier job of the sweep may have set it


def tune_cpu_memory() -> None:
    # oneDNN, and torch for it, keep a kernel of about 1 MB for each of 1,024 shapes. A layer has a few dozen.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # read at their first product
        os.environ.setdefault(variable, "64")
    if platform.libc_ver()[0] == "glibc":  # which would give a pass's memory back, for the next to fault in again
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**30)
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)


@contextmanager
def quick_imports() -> Iterator[None]:
    """They make a million objects that live for good. Searching those for garbage is a third of the start-up time."""
    if "transformers" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@contextmanager
def output_to(log: Path) -> Iterator[TextIO]:
    """Yield the real standard output. The descriptors are redirected too, since NCCL and gloo write from C++."""
    _flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with (
        log.open("a", buffering=1, encoding="utf-8", errors="backslashreplace") as file,
        _terminal() as terminal,
        scrubbed(log),
    ):
        for descriptor in saved:
            os.dup2(file.fileno(), descriptor)
        try:
            # Log handlers made in here keep their stream, so it must be one that outlives the file.
            stream = forgiving(sys.__stderr__ or sys.stderr, partial(_complain, log, terminal))
            with redirect_stdout(stream), redirect_stderr(stream):
                yield terminal
        finally:
            _flush()
            for descriptor, original in saved.items():
                os.dup2(original, descriptor)
                os.close(original)


def _complain(log: Path, terminal: TextIO, error: OSError) -> None:
    if not terminal.closed:
        print(f"{log} can't be written ({error.strerror}). The run goes on.", file=forgiving(terminal), flush=True)


def descriptor_of(stream: TextIO) -> int | None:
    try:
        return stream.fileno()
    except (AttributeError, OSError, ValueError):
        return None


def _terminal() -> AbstractContextManager[TextIO]:
    """A notebook's output, or one that the caller redirected, doesn't go through the descriptors that we take."""
    if (descriptor := descriptor_of(sys.stdout)) in (1, 2):
        return os.fdopen(os.dup(descriptor), "w", buffering=1, errors="replace")
    return nullcontext(sys.stdout)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream:
            forgiving(stream).flush()


@contextmanager
def exit_as_error(on_exit: Callable[[str], None] = lambda message: None) -> Iterator[None]:
    """Inside, `os._exit` raises. `on_exit` is told first, since the error may be caught or be another thread's."""
    _guards.append(guard := (os.getpid(), on_exit))
    try:
        with replaced(os, "_exit", _guarded_exit):
            yield
    finally:
        _guards.remove(guard)


def _guarded_exit(status: int) -> NoReturn:
    if not _guards or _guards[-1][0] != os.getpid():  # a forked child ends this way, and must
        exit_now(status)
    caller = sys._getframe(1)
    message = f"os._exit({status}) was called at {caller.f_code.co_filename}:{caller.f_lineno}, before the run's end."
    _guards[-1][1](message)
    raise UserCodeError(message)


def redact_tracebacks() -> None:
    """Hide secrets in the traceback of an error that nobody catches. For a command's own process only."""
    sys.excepthook = lambda _, error, __: print_error("".join(traceback.format_exception(error)).rstrip())


def end_process(status: int, in_group: bool = False) -> NoReturn:
    """A run that went badly may have left a thread that hangs. One that went well gives its threads a while."""
    if in_group or status:
        exit_without_teardown(status)
    _exit_at_the_latest(status)
    sys.exit(status)


def _exit_at_the_latest(status: int) -> None:
    timer = threading.Timer(_TIME_TO_EXIT, exit_now, [status])
    timer.daemon = True
    timer.start()


def exit_without_teardown(status: int) -> NoReturn:
    """Exit handlers still run, and files that the user's code left open are still written.

    gloo's threads outlive their process group. One that frees a tensor while Python is shutting down aborts the
    process, which would turn a finished run into a failed one. The teardown also waits for any thread that hangs.
    """
    _exit_at_the_latest(status)
    run_exit_handlers()
    gc.unfreeze()
    for thing in gc.get_objects():
        if type(thing) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):  # closed, or its reader is gone
                thing.flush()
    exit_now(status)
