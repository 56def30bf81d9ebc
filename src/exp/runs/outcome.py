"""How a run ended. When several ranks fail, the first one's reason stands: the rest only saw it vanish."""

import json
import os
import sys
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path

from exp.errors import Exit, SaveError, UserError
from exp.runs.files import read_json, write_json
from exp.runs.folder import RunFolder, Status
from exp.runs.provenance import now

# An error is shown at the last line of the user's own code, if it passed through any.
_LIBRARIES = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
_STATUS: dict[Exit, Status] = {Exit.DONE: "finished", Exit.INTERRUPTED: "interrupted"}


@dataclass(frozen=True)
class Outcome:
    exit: Exit
    message: str = ""
    signal: int | None = None  # that asked the run to stop, even if it finished all the same
    in_save: bool = False

    @property
    def status(self) -> Status:
        return _STATUS.get(self.exit, "failed")

    @classmethod
    def of(cls, error: BaseException, log: str = "") -> "Outcome":
        if isinstance(error, KeyboardInterrupt):
            return INTERRUPTED
        if isinstance(error, UserError):
            return cls(Exit.BAD_INPUT, str(error))
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__ or error.__traceback__)
        frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(_LIBRARIES)), frames[-1])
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
    draft.write_text(json.dumps(asdict(outcome)), encoding="utf-8")
    try:
        os.link(draft, folder.logs / "failure.json")  # atomic, on network file systems too
    except FileExistsError:
        return False
    finally:
        draft.unlink()
    record_outcome(folder, outcome)
    return True


def correct_failure(folder: RunFolder, outcome: Outcome) -> None:
    """For one who knows better than the ranks, having seen one of them killed."""
    write_json(folder.logs / "failure.json", asdict(outcome))


def first_failure(folder: RunFolder) -> Outcome | None:
    saved = read_json(folder.logs / "failure.json")
    return Outcome(Exit(saved["exit"]), saved["message"], in_save=saved["in_save"]) if saved else None


def forget_failure(folder: RunFolder) -> None:
    (folder.logs / "failure.json").unlink(missing_ok=True)
