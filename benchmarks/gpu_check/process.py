"""Give each part a process of its own, with a time limit, on the source tree and off the network."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.check import Check

ROOT = Path(__file__).resolve().parents[2]
_LOG_LINES = 60
_SECONDS_BETWEEN_RESULTS = 5
_RUNS_FILES = ("*terminal", "*/logs/rank*.log", "*/metrics.jsonl")


def install_wheels(wheels: Path, into: Path) -> Path:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-index", "--no-deps"]
    command = [*pip, "--no-compile", "--target", str(into), *map(str, sorted(wheels.glob("*.whl")))]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(f"--wheels {wheels} can't be installed for {sys.executable}:\n{result.stderr.strip()}")
    return into


def part_environment(scratch: Path, packages: Path | None) -> dict[str, str]:
    paths = [ROOT / "src", ROOT, packages, os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # or every process would compile the wheels' modules again
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(scratch / "datasets"),
    }


def run_part(check: Check, environment: dict[str, str], seconds: float, limit: str) -> Iterator[dict[str, Any]]:
    """Its result so far, every few seconds, and last the final one. `limit` is the option that `seconds` came from."""
    began, command = time.monotonic(), [sys.executable, "-m", "benchmarks.gpu_check.parts", json.dumps(asdict(check))]
    with check.log.open("a") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        while process.poll() is None and (left := began + seconds - time.monotonic()) > 0:
            yield _result(check, "running", began)
            with suppress(subprocess.TimeoutExpired):
                process.wait(min(left, _SECONDS_BETWEEN_RESULTS))
        status = "timed out" if process.poll() is None else None
    except KeyboardInterrupt:
        status = "stopped"
    finally:
        _end(process)
    check.require(status != "timed out", f"It was stopped after {seconds:.0f} s. {limit} gives it longer.")
    check.require(bool(status) or not process.returncode, f"Its process ended with status {process.returncode}.")
    yield _result(check, status or _verdict(check.findings), began)


def _end(process: subprocess.Popen[bytes]) -> None:
    """torchrun's ranks are outside the process group, but they follow their parent."""
    if process.poll() is None:
        process.send_signal(signal.SIGUSR1)  # on which it logs where it has got to
        time.sleep(0.5)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _verdict(findings: dict[str, Any]) -> str:
    return "failed" if "problems" in findings else "skipped" if findings.get("skipped") else "passed"


def _result(check: Check, status: str, began: float) -> dict[str, Any]:
    result = {"status": status, "seconds": round(time.monotonic() - began, 1), **check.findings}
    if status in ("passed", "skipped"):
        return result
    files = sorted(file for pattern in _RUNS_FILES for file in check.folder.glob(pattern))
    return result | {"log": _tail(check.log), "files": {str(f.relative_to(check.folder)): _tail(f) for f in files}}


def _tail(file: Path) -> list[str]:
    with suppress(FileNotFoundError):  # the part may have removed it meanwhile
        return file.read_text(errors="replace").splitlines()[-_LOG_LINES:]
    return []
