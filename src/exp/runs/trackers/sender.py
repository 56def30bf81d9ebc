"""A run's side of its tracker: the check of `tracker.*`, and the process that `exp.runs.trackers` runs in."""

import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from exp.config.schema import TrackerConfig
from exp.errors import UserError
from exp.progress import made_progress
from exp.runs.folder import RunFolder
from exp.runs.scrubbing import scrub
from exp.runs.stop import Ending

SECONDS_TO_FINISH = 60
_PACKAGES = {"wandb": "wandb", "mlflow": "mlflow-skinny sqlalchemy alembic", "trackio": "trackio"}


def check_tracker(tracker: TrackerConfig) -> None:
    if tracker.name is None:
        if tracker != TrackerConfig():
            raise UserError(f"tracker.* is set, but no tracker is chosen. Add tracker={'|'.join(_PACKAGES)}.")
        return
    if tracker.offline and tracker.name != "wandb":
        raise UserError(f"tracker.offline is for wandb. Without a tracker.url, {tracker.name} stays on this machine.")
    if not all(find_spec(package.removesuffix("-skinny")) for package in _PACKAGES[tracker.name].split()):
        raise UserError(
            f"tracker={tracker.name} needs packages that are missing: pip install {_PACKAGES[tracker.name]}"
        )


def problem_file(folder: RunFolder) -> Path:
    return folder.logs / "tracker-problem.txt"


class Sender:
    def __init__(self, folder: RunFolder, settings: TrackerConfig, warn: Callable[[str], None]) -> None:
        self._folder, self._name, self._warn, self._has_warned = folder, settings.name, warn, False
        self._process: subprocess.Popen[bytes] | None = None
        try:
            problem_file(folder).unlink(missing_ok=True)
            folder.tracker.mkdir(exist_ok=True)
            with (folder.logs / "tracker.log").open("ab") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "exp.runs.trackers", str(folder.path)],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # out of Ctrl-C's reach
                )
        except OSError as error:
            self._warn_once(str(error))
        self._tell(settings.model_dump_json())

    def check(self) -> None:
        with suppress(OSError):
            self._warn_once(problem_file(self._folder).read_text(encoding="utf-8"))

    def close(self, ending: Ending | None) -> None:
        """The process ends itself within `SECONDS_TO_FINISH`."""
        self._tell(ending or "")
        while self._process and self._process.returncode is None:
            made_progress()
            with suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=1)
        scrub(self._folder.logs / "tracker.log")  # it may have ended by its alarm
        self.check()
        if not self._process or self._process.returncode:
            self._warn(f"{self._name} lacks some steps; see logs/tracker.log. To send them: exp track {self._folder}")

    def _tell(self, line: str) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError):  # it has died, which `close` reports
                self._process.stdin.write(f"{line}\n".encode())

    def _warn_once(self, problem: str) -> None:
        if problem and not self._has_warned:
            self._has_warned = True
            self._warn(f"{self._name} can't be written to ({problem}). The run goes on, and keeps trying.")
