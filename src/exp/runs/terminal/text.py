"""Text that is safe to print, commands that are safe to paste, and streams that can't end a run."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TextIO, cast

from exp.config.redaction import redact, redact_error
from exp.runs.folder import RunFolder
from exp.runs.metrics import ROUNDING

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # and what UTF-8 can't hold


def inert(text: str) -> str:
    """Text from a user or a model, with no secret, and nothing left that a terminal would obey."""
    return _escaped(redact(text))


def inert_cells(rows: list[list[str]]) -> list[list[str]]:
    """The same for a table, for which the secrets are looked up once."""
    return [list(map(_escaped, row)) for row in redact(rows)]


def _escaped(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match.group())[1:-1], text)


def printable(text: str) -> str:
    """The same for a file, which may have tabs and line ends of any kind."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0] if match[0] in "\t\r" else inert(match[0]), text)


def print_error(message: str) -> None:
    print(inert(redact_error(message)), file=forgiving(sys.stderr), flush=True)


def command_for(name: str, folder: RunFolder) -> str:
    return inert(shlex.join(["exp", name, str(folder)]))


def override(key: str, value: str) -> str:
    """`key=value` as Hydra must get it."""
    plain = value.isascii() and all(character.isalnum() or character in "_-./" for character in value)
    quoted = "'" + value.replace("'", "\\'") + "'"
    return f"{key}={value if plain else quoted}"


def format_figure(value: float | None) -> str:
    """With three decimals, unless those would show nothing of it."""
    if value is None:
        return "-"
    return "0.000" if abs(value) < ROUNDING else f"{value:.2g}" if abs(value) < 0.0005 else f"{value:.3f}"


def format_share(share: float) -> str:
    """0% is none, and 100% is all."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def forgiving(stream: TextIO, complain: Callable[[OSError], None] = lambda _: None) -> TextIO:
    """The stream, without secrets. It drops what it can't write, as to a closed pipe, and complains the first time."""
    return cast(TextIO, _Forgiving(stream, complain))


class _Forgiving:
    def __init__(self, stream: TextIO, complain: Callable[[OSError], None]) -> None:
        self._stream, self._complain, self._has_failed = stream, complain, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, redact(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., Any], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            with suppress(OSError, ValueError):
                self._drop_buffer(for_good=isinstance(error, BrokenPipeError))
            if not self._has_failed:
                self._has_failed = True
                self._complain(error)

    def _drop_buffer(self, for_good: bool) -> None:
        """Python would try it again when it exits, and then exit with an error. A disk may get room, unlike a pipe."""
        descriptor = self._stream.fileno()
        with open(os.devnull, "wb") as nowhere, os.fdopen(os.dup(descriptor), "wb") as original:  # noqa: PTH123
            os.dup2(nowhere.fileno(), descriptor)
            self._stream.flush()
            if not for_good:
                os.dup2(original.fileno(), descriptor)
