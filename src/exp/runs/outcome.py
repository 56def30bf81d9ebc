"""What a run's processes tell each other through files in `logs/`: that they make progress, and how they ended.

When several ranks fail, the first one's reason stands: the rest only saw it vanish. The heartbeat's files are empty,
so a full disk doesn't stop it.
"""

import json
import os
import sys
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from exp.config.redaction import redact_error
from exp.config.schema import TimeoutConfig
from exp.errors import Exit, LinkError, SaveError, UserError
from exp.runs.files import read_json, write_json
from exp.runs.folder import RunFolder
from exp.runs.record import Status, now

# An error is shown at the last line of the user's own code, if it passed through any.
LIBRARIES = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
_STATUS: dict[Exit, Status] = {Exit.DONE: "finished", Exit.INTERRUPTED: "interrupted"}
_CLOCK_SKEW = 300  # seconds; SLURM itself tolerates no more


@dataclass(frozen=True)
class Outcome:
    exit: Exit
    message: str = ""
    signal: int | None = None  # that asked the run to stop, even if it finished all the same
    in_save: bool = False
    stalled: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", redact_error(self.message))

    @property
    def status(self) -> Status:
        return _STATUS.get(self.exit, "failed")

    @property
    def diverged(self) -> bool:
        return self.message.startswith("Diverged:")

    @classmethod
    def of(cls, error: BaseException, log: str = "") -> "Outcome":
        if isinstance(error, KeyboardInterrupt):
            return INTERRUPTED
        if isinstance(error, UserError):
            return cls(Exit.BAD_INPUT, str(error))
        if isinstance(error, LinkError):
            return cls(Exit.FAILED, str(error))
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__ or error.__traceback__)
        frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(LIBRARIES)), frames[-1])
        lines = [f"{type(error).__name__}: {error}", f"  at {frame.filename}:{frame.lineno}"]
        if "gloo" in str(error) and "Timed out" in str(error):
            lines.append("A rank waited too long for another. If that one was only slow, raise trainer.ddp_timeout.")
        message = "\n".join([*lines, f"The traceback is in {log}"] if log else lines)
        return cls(Exit.FAILED, message, in_save=isinstance(error, SaveError))


DONE = Outcome(Exit.DONE)
INTERRUPTED = Outcome(Exit.INTERRUPTED, "Interrupted.")


def record_outcome(folder: RunFolder, outcome: Outcome) -> None:
    error = outcome.message if outcome.status == "failed" else None
    folder.update_record(outcome.status, ended=now(), error=error, exit_status=outcome.exit)


def claim_failure(folder: RunFolder, outcome: Outcome) -> bool:
    """Record the failure unless another rank already has, and return whether this one was first."""
    draft = folder.logs / f".failure-{os.getpid()}-{os.environ.get('RANK', 0)}"
    try:
        draft.write_text(json.dumps(asdict(outcome)), encoding="utf-8")
        os.link(draft, folder.logs / "failure.json")  # atomic, on network file systems too
    except FileExistsError:
        return False
    except OSError:  # with a full disk, the terminal is the only place for the reason
        return first_failure(folder) is None
    finally:
        draft.unlink(missing_ok=True)
    with suppress(OSError):
        record_outcome(folder, outcome)
    return True


def correct_failure(folder: RunFolder, outcome: Outcome) -> None:
    """Replace the ranks' reason. Their parent knows better if it saw one of them killed."""
    with suppress(OSError):
        write_json(folder.logs / "failure.json", asdict(outcome))


def end_ranks(folder: RunFolder) -> None:
    """Every rank, or else its watchdog, takes this for the end of the run, on whichever machine it is."""
    correct_failure(folder, first_failure(folder) or INTERRUPTED)


def first_failure(folder: RunFolder) -> Outcome | None:
    if not (saved := read_json(folder.logs / "failure.json")):
        return None
    return replace(Outcome(**saved), exit=Exit(saved["exit"]), signal=None)


def forget_failure(folder: RunFolder) -> None:
    """Delete all that tells how the last attempt ended."""
    for file in (folder.logs / "failure.json", *folder.logs.glob("done-rank*")):
        file.unlink(missing_ok=True)
    forget_heartbeat(folder)


def mark_done(folder: RunFolder, rank: int) -> None:
    with suppress(OSError):  # an empty file needs next to no room, and a lone process needs no proof
        (folder.logs / f"done-rank{rank}").touch()


def proven_done(folder: RunFolder, ranks: Iterable[int]) -> Outcome:
    """An exit status of 0 proves nothing: any code can end its process with it, and a wrapper can make it up."""
    if early := [rank for rank in ranks if not (folder.logs / f"done-rank{rank}").exists()]:
        return first_failure(folder) or ended_early(early[0])
    return DONE


def ended_early(rank: int) -> Outcome:
    cause = "It was killed, or something that it ran, such as a reward, ended its process."
    return Outcome(Exit.FAILED, f"Rank {rank} ended before its work was done. {cause}")


def beat(folder: RunFolder) -> None:
    with suppress(OSError):
        _heartbeat(folder).touch()


def last_beat(folder: RunFolder) -> float | None:
    """When a rank last made progress, by the file server's clock."""
    try:
        with _heartbeat(folder).open("rb") as file:  # NFS answers a plain stat from its cache
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return None


def mark_stalled(folder: RunFolder, stalled: bool) -> None:
    with suppress(OSError):
        _mark(folder).touch() if stalled else _mark(folder).unlink()


def is_stalled(folder: RunFolder) -> bool:
    """Whether a running run is stuck. One that froze along with its watchdogs has only an old heartbeat."""
    if _mark(folder).exists():
        return True
    latest = last_beat(folder)
    if latest is None or (age := time.time() - latest - _CLOCK_SKEW) < 0:
        return False
    try:
        warn = TimeoutConfig(**folder.read_config_values().get("timeout", {})).warn
    except (UserError, ValueError):
        return False
    return warn is not None and age > warn


def forget_heartbeat(folder: RunFolder) -> None:
    for file in (_heartbeat(folder), _mark(folder)):
        file.unlink(missing_ok=True)


def _heartbeat(folder: RunFolder) -> Path:
    return folder.logs / "heartbeat"


def _mark(folder: RunFolder) -> Path:
    return folder.logs / "stalled"
