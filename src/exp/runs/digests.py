"""Tell files apart by their content, in seconds whatever their size."""

import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import xxhash

from exp.progress import made_progress

READ_WHOLE = 2 * 10**9  # bytes in all. Beyond that, the large files are read in part.
_SMALL = 2**26
_CHUNK = 2**22
_WINDOW = 2**14
_EVEN_WINDOWS = 64
_THREADS = 16  # a network file system answers many reads at once


def digests(files: Mapping[str, Path]) -> dict[str, str]:
    in_part = sum(file.stat().st_size for file in files.values()) > READ_WHOLE
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(files, pool.map(lambda file: _digest(file, in_part), files.values()), strict=True))


def _digest(path: Path, in_part: bool) -> str:
    size = path.stat().st_size
    digest = xxhash.xxh3_128(str(size).encode())
    with path.open("rb") as file:
        if in_part and size > _SMALL:
            pieces = [(place, _WINDOW) for place in range(size - _WINDOW, 0, -size // _EVEN_WINDOWS)]
            pieces += _around_tensors(file, size) if path.suffix == ".safetensors" else []
        else:
            pieces = [(place, _CHUNK) for place in range(0, size, _CHUNK)]
        for place, length in pieces:
            digest.update(os.pread(file.fileno(), length, place))
            made_progress()
    return digest.hexdigest()


def _around_tensors(file: BinaryIO, size: int) -> list[tuple[int, int]]:
    """The header, and both ends of every tensor, so that a change to a single layer shows."""
    header = 8 + int.from_bytes(file.read(8), "little")
    try:
        tensors = json.loads(file.read(min(header, size, _SMALL) - 8))
    except ValueError:  # loading it will say so
        return []
    starts = sorted(tensor["data_offsets"][0] for name, tensor in tensors.items() if name != "__metadata__")
    return [(0, header), *((max(0, header + start - _WINDOW // 2), _WINDOW) for start in starts)]
