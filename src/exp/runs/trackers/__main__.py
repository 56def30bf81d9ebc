"""The process that `Sender` starts. Its input has the settings, and then how the run ended."""

import signal
import sys
import threading
import traceback
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import cast

from filelock import FileLock

from exp.config.redaction import redact_error
from exp.config.schema import TrackerConfig
from exp.errors import first_line
from exp.runs.folder import RunFolder
from exp.runs.scrubbing import scrubbed
from exp.runs.stop import TIME_LIMIT_WARNING, Ending
from exp.runs.trackers.mirror import Mirror
from exp.runs.trackers.sender import SECONDS_TO_FINISH, problem_file

_POLL, _RETRY = 2, 30  # seconds


def follow(folder: RunFolder, settings: TrackerConfig, ended: Future[Ending | None]) -> None:
    mirror = Mirror(folder, settings)
    while not ended.done():
        wait([ended], _POLL if _caught_up(mirror, folder) else _RETRY)
    if not _caught_up(mirror, folder):
        sys.exit(1)
    mirror.close(ended.result())


def _caught_up(mirror: Mirror, folder: RunFolder) -> bool:
    try:
        mirror.catch_up()
    except Exception as error:  # each library has its own
        with suppress(OSError):
            traceback.print_exc()
            problem_file(folder).write_text(redact_error(first_line(error))[:200], encoding="utf-8")
        return False
    return True


def _await_end(ended: Future[Ending | None]) -> None:
    said = sys.stdin.readline().strip()
    signal.alarm(SECONDS_TO_FINISH)  # which ends this process, even if the run's was killed
    ended.set_result(cast(Ending, said) or None)


def main() -> None:
    for number in (signal.SIGTERM, TIME_LIMIT_WARNING):  # SLURM signals every process, and the run has yet to save
        signal.signal(number, signal.SIG_IGN)
    folder, settings = RunFolder(Path(sys.argv[1])), TrackerConfig.model_validate_json(sys.stdin.readline())
    ended: Future[Ending | None] = Future()
    threading.Thread(target=_await_end, args=[ended], daemon=True).start()
    with FileLock(folder.tracker / "lock"), scrubbed(folder.logs / "tracker.log"):
        follow(folder, settings, ended)


if __name__ == "__main__":
    main()
