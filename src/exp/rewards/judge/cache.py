"""A judge's answers, kept in the run's folder: a resumed run pays for none again, and gets the very same ones."""

import logging
import threading
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import xxhash

from exp.rewards.judge.verdicts import Answer
from exp.runs.files import append_bytes, decode, encode, read_lines


class AnswerCache:
    """Memory holds only where each answer is. With no file, nothing is kept."""

    def __init__(self, file: Path | None = None) -> None:
        self._file, self._offsets = file, dict[str, int]()
        self._writing, offset = threading.Lock(), 0
        for line in read_lines(file) if file else ():
            if (row := decode(line)) and "question" in row:
                self._offsets[row["question"]] = offset
            offset += len(line)

    def __len__(self) -> int:
        return len(self._offsets)

    def get(self, question: str) -> Answer | None:
        if not self._file or (offset := self._offsets.get(key := _key(question))) is None:
            return None
        try:
            with self._file.open("rb") as file:
                file.seek(offset)
                row = decode(file.readline()) or {}
            return Answer(**row["answer"]) if row["question"] == key else None
        except (OSError, KeyError, TypeError):  # it was deleted or damaged, and the judge can be asked again
            return None

    def add(self, answers: Mapping[str, Answer]) -> None:
        if not self._file:
            return
        lines = {_key(q): encode({"question": _key(q), "answer": asdict(a)}) for q, a in answers.items()}
        try:
            self._file.parent.mkdir(exist_ok=True)
            with self._writing:
                offset = self._start_line(self._file)
                append_bytes(self._file, b"".join(lines.values()))
        except OSError as error:
            logging.getLogger(__name__).warning("The judge's answers can't be kept (%s). The run goes on.", error)
            return
        for key, line in lines.items():
            self._offsets[key] = offset
            offset += len(line)

    @staticmethod
    def _start_line(path: Path) -> int:
        """Where the next line will begin. A kill may have left half of one."""
        with path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            if file.read() not in (b"", b"\n"):
                file.write(b"\n")
            return file.tell()


def _key(question: str) -> str:
    return xxhash.xxh3_128_hexdigest(question.encode(errors="surrogatepass"))
