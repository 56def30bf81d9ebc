"""The lines of a text file, gzipped or not, in the encodings that announce themselves."""

import gzip
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO

from exp.data.rows import LARGEST_ROW, BadRow, Row, too_large
from exp.errors import UserError

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # where `surrogateescape` puts the bytes that it can't decode
_GZIP = b"\x1f\x8b"


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == _GZIP
    return gzip.open(path) if zipped else path.open("rb")  # type: ignore[return-value]


def open_text(path: Path) -> TextIO:
    data = open_bytes(path)
    encoding = json.detect_encoding(data.read(4))
    data.seek(0)
    return io.TextIOWrapper(data, encoding, errors="surrogateescape")


def check_decoded(text: str, path: Path, first_line: int) -> str:
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise UserError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8.")
    return text


def lines_of(path: Path) -> Iterator[tuple[int, str | BadRow]]:
    """Numbered from 1. A line over the limit is never held whole."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(LARGEST_ROW + 1), ""), 1):
            if len(line.removesuffix("\n")) <= LARGEST_ROW:
                yield number, check_decoded(line.removeprefix("\ufeff"), path, number)  # joined files have many BOMs
                continue
            yield number, too_large()
            while line and not line.endswith("\n"):
                line = file.readline(LARGEST_ROW)


def text_rows(path: Path) -> Iterator[Row]:
    for number, line in lines_of(path):
        if isinstance(line, BadRow):
            yield Row(f"{path}, line {number}", line)
        elif number == 1 and re.match(r'\s*\[?\s*\{\s*"', line):
            raise UserError(
                f"{path} holds JSON, but a .txt file is read as one prompt on each line. Rename it to .json."
            )
        elif line.strip():
            yield Row(f"{path}, line {number}", {"prompt": line.rstrip()})
