"""The time that a run has worked, over all of its attempts. Waiting in a queue is not counted."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, get_args

from exp.runs.files import DamagedFile, read_json, write_json
from exp.runs.folder import RunFolder

Phase = Literal["loading", "sampling", "tools", "rewards", "updating", "evaluating", "saving", "other"]
_FILE = "compute.json"
_RESERVE = 2**16  # bytes


class Clock(threading.local):
    """Where this thread's time goes. Every second counts toward exactly one phase."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._seconds: Counter[str] = Counter()
        self._phase: Phase = "loading"
        self._since = time.monotonic()
        self.idled = 0.0  # seconds in which the device had nothing to do, beside those of waiting for tools
        self.in_steps: Counter[str] = Counter()  # seconds: `all`, and those in which each device was idle

    def enter(self, phase: Phase) -> None:
        now = time.monotonic()
        self._seconds.update({self._phase: now - self._since})
        self._phase, self._since = phase, now

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        outer = self._phase
        self.enter(phase)
        try:
            yield
        finally:
            self.enter(outer)

    def wait_for(self, work: Callable[[], Counter[str]]) -> None:
        """For another thread's work, which gives its own seconds. The wait is shared among the phases as those are."""
        self.enter(self._phase)
        theirs, now = work(), time.monotonic()
        self._seconds.update({phase: (now - self._since) * part / theirs.total() for phase, part in theirs.items()})
        self._since = now

    @contextmanager
    def idling(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.idled += time.monotonic() - began

    def seconds(self) -> Counter[str]:
        self.enter(self._phase)
        return self._seconds.copy()


clock = Clock()


@contextmanager
def counting_time(folder: RunFolder, devices: int) -> Iterator[None]:
    began, file = time.time(), folder.path / _FILE
    clock.restart()
    try:
        earlier, phases = _seconds(folder) or 0, Counter(seconds_by_phase(folder))
        clock.in_steps.update(read_json(file).get("idle", {}))
    except DamagedFile:
        earlier, phases = 0, Counter()
        print(f"{folder}/{_FILE} is damaged, so the time of earlier attempts is not counted.")
    always = {"devices": devices, "idle": clock.in_steps}
    with suppress(OSError):
        write_json(file, always | {"seconds": earlier, "phases": phases, "working_since": began})
    try:
        with _reserving_room(folder):
            yield
    finally:
        seconds, phases = earlier + time.time() - began, phases + clock.seconds()
        with suppress(OSError):  # a full disk has its own error, which this one must not replace
            write_json(file, always | {"seconds": seconds, "phases": phases})


@contextmanager
def _reserving_room(folder: RunFolder) -> Iterator[None]:
    """Holds a little of the disk, and frees it in time to record how the run ended."""
    reserve = folder.logs / "reserve"
    with suppress(OSError):
        reserve.write_bytes(bytes(_RESERVE))
    try:
        yield
    finally:
        reserve.unlink(missing_ok=True)


def seconds_by_phase(folder: RunFolder) -> dict[str, float]:
    """Rank 0's time. An attempt that is running, or was killed, counts as `other`."""
    saved = read_json(folder.path / _FILE).get("phases", {})
    known = {phase: float(saved[phase]) for phase in get_args(Phase) if phase in saved and phase != "other"}
    return {**known, "other": max(0.0, (_seconds(folder) or 0) - sum(known.values()))}


def idle_shares(folder: RunFolder) -> dict[str, float]:
    """By device, the share of the training steps' time in which it waited."""
    seconds = dict(read_json(folder.path / _FILE).get("idle", {}))
    whole = seconds.pop("all", 0)
    return {device: min(1.0, idle / whole) for device, idle in seconds.items() if whole}


def device_seconds(folder: RunFolder) -> dict[str, float]:
    """Summed over the ranks, by run: this one, and those that it is a soup of."""
    if (seconds := _seconds(folder)) is None:
        return {}
    inherited = folder.read_record().inherited_device_seconds
    return {**inherited, str(folder.path): seconds * read_json(folder.path / _FILE)["devices"]}


def _seconds(folder: RunFolder) -> float | None:
    """An attempt that is running, or was killed, counts until the last thing that it wrote."""
    if not (saved := read_json(folder.path / _FILE)):
        return None
    if "working_since" not in saved:
        return float(saved["seconds"])
    files = [folder.path / _FILE, *(f for f in (folder.metrics, *folder.checkpoints.glob("*.jsonl")) if f.exists())]
    return float(saved["seconds"] + max(0, max(file.stat().st_mtime for file in files) - saved["working_since"]))
