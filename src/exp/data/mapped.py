"""Memory-mapped Arrow files, whose pages are let go of as they are read.

A mapped page counts as the process's own from its first use, so one pass over a dataset would add the dataset's size.
The system keeps the pages in its cache for as long as it has room.
"""

import mmap
from pathlib import Path
from weakref import WeakSet

import pyarrow as pa

_MOST_HELD = 64 * 2**20  # bytes
_AROUND_A_READ = 2**18  # bytes that the system maps beside those that were asked for

_maps: WeakSet[mmap.mmap] = WeakSet()  # here, since a dataset's transform is copied and pickled
_held = 0


def mapped_table(path: Path) -> pa.Table:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _maps.add(memory)
    table = pa.ipc.open_stream(pa.py_buffer(memory)).read_all()
    memory.madvise(mmap.MADV_DONTNEED)
    return table


def note_read(size: int) -> None:
    global _held
    _held += size + _AROUND_A_READ
    if _held > _MOST_HELD:
        _held = 0
        for memory in list(_maps):
            memory.madvise(mmap.MADV_DONTNEED)
