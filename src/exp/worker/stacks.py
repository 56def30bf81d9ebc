"""From faulthandler's dump of all threads, the few lines that say where a rank is."""

import re

from exp.runs.outcome import LIBRARIES

_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
_INNERMOST = 6  # frames of the main thread that are shown whoever wrote them
_MOST_LINES = 16


def in_short(dump: str) -> list[str]:
    """The main thread's innermost frames, and the user's own in any thread."""
    *others, main = [_FRAME.findall(thread) for thread in dump.strip().split("\n\n")]  # the oldest comes last
    lines = [_line(frame) for depth, frame in enumerate(main) if depth < _INNERMOST or _is_users(frame)]
    lines += [f"{_line(frame)}, in another thread" for frames in others for frame in frames if _is_users(frame)]
    return list(dict.fromkeys(lines))[:_MOST_LINES]


def _is_users(frame: tuple[str, ...]) -> bool:
    return not frame[0].startswith(LIBRARIES)


def _line(frame: tuple[str, ...]) -> str:
    return "at {}:{} in {}".format(*frame)
