"""The time that a run has worked, over all of its attempts. Waiting in a queue is not counted."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from exp.runs.backlog import reserving_room
from exp.runs.files import DamagedFile, read_json, write_json
from exp.runs.folder import RunFolder

_FILE = "compute.json"


@contextmanager
def counting_time(folder: RunFolder, devices: int) -> Iterator[None]:
    began = time.time()
    try:
        earlier = _seconds(folder) or 0
    except DamagedFile:
        earlier = 0
        print(f"{folder}/{_FILE} is damaged, so the time of earlier attempts is not counted.")
    with suppress(OSError):
        write_json(folder.path / _FILE, {"devices": devices, "seconds": earlier, "working_since": began})
    try:
        with reserving_room(folder):
            yield
    finally:
        with suppress(OSError):  # a full disk has its own error, which this one must not replace
            write_json(folder.path / _FILE, {"devices": devices, "seconds": earlier + time.time() - began})


def device_seconds(folder: RunFolder) -> dict[str, float]:
    """Summed over the ranks, by run: this one, and those that it is a soup of."""
    if (seconds := _seconds(folder)) is None:
        return {}
    inherited = folder.read_record().get("inherited_device_seconds", {})
    return {**inherited, str(folder.path): seconds * read_json(folder.path / _FILE)["devices"]}


def _seconds(folder: RunFolder) -> float | None:
    """An attempt that is running, or was killed, counts until the last thing that it wrote."""
    if not (saved := read_json(folder.path / _FILE)):
        return None
    if "working_since" not in saved:
        return float(saved["seconds"])
    files = [folder.path / _FILE, *(f for f in (folder.metrics, *folder.checkpoints.glob("*.jsonl")) if f.exists())]
    return float(saved["seconds"] + max(0, max(file.stat().st_mtime for file in files) - saved["working_since"]))
