"""What produced a run: the command, the code and the machine."""

import os
import platform
import shlex
import subprocess
import sys
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from exp.config.schema import HardwareConfig
from exp.runs.files import Row

_PACKAGES = ("exp-rl", "torch", "transformers", "trl", "peft", "accelerate", "deepspeed", "datasets", "hydra-core")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def provenance(hardware: HardwareConfig, arguments: list[str]) -> Row:
    commit = _git("rev-parse", "HEAD")
    return {
        "command": shlex.join(["python", "-m", "exp.run", *arguments]),
        "working_directory": str(Path.cwd()),
        "git_commit": commit,
        "git_dirty": bool(_git("status", "--porcelain", "--untracked-files=no")) if commit else None,
        "packages": {"python": sys.version.split()[0], **{name: _version(name) for name in _PACKAGES}},
        "hardware": {"host": platform.node(), "platform": platform.platform(), **hardware.model_dump(mode="json")},
        "job_id": os.environ.get("SLURM_JOB_ID"),
        "pid": os.getpid(),
        "started": now(),
    }


def _version(package: str) -> str | None:
    """None for one that is not installed, as when exp runs from its source tree."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _git(*arguments: str) -> str | None:
    """Ask about the working directory's repository, which holds the user's rewards and configs."""
    try:
        result = subprocess.run(["git", *arguments], capture_output=True, text=True, check=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.strip()
