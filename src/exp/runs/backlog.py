"""A full disk must not end a run that only wanted to log something."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from exp.runs.files import append_bytes
from exp.runs.folder import RunFolder

_MOST_BYTES = 2**26  # that wait for one file
_RESERVE = 2**16


class Backlog:
    """Writes that fail wait in memory, and are tried again, in order, with every later one."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._waiting: dict[Path, deque[tuple[Callable[[], None], int]]] = defaultdict(deque)
        self._said: set[str] = set()

    def append(self, file: Path, content: bytes) -> None:
        self.write(file, partial(append_bytes, file, content), len(content))

    def write(self, file: Path, action: Callable[[], None], size: int = 0) -> None:
        """`action` must be safe to repeat after it has failed, and `size` is the memory that it holds."""
        self.retry()
        if self._waiting[file] and size + sum(held for _, held in self._waiting[file]) > _MOST_BYTES:
            self._say_once(f"{file} still can't be written, so it will lack what is logged until there is room")
            return
        self._waiting[file].append((action, size))
        self.retry()

    def retry(self) -> None:
        for file, actions in self._waiting.items():
            try:
                while actions:
                    actions[0][0]()
                    actions.popleft()
            except OSError as error:
                outlook = "The run goes on, and catches up once there is room"
                self._say_once(f"{file} can't be written ({error.strerror}). {outlook}.")

    def close(self) -> None:
        self.retry()
        for file in (file for file, actions in self._waiting.items() if actions):
            self._say_once(f"{file} lacks its latest entries, which could not be written")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._warn(text)


@contextmanager
def reserving_room(folder: RunFolder) -> Iterator[None]:
    """Holds a little of the disk, and frees it in time to record how the run ended."""
    reserve = folder.logs / "reserve"
    with suppress(OSError):
        reserve.write_bytes(bytes(_RESERVE))
    try:
        yield
    finally:
        reserve.unlink(missing_ok=True)
