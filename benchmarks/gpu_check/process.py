"""Give each part a process of its own, with a time limit, on the source tree and off the network."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.check import Check

ROOT = Path(__file__).resolve().parents[2]
_LOG_LINES = 60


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


def run_part(check: Check, environment: dict[str, str], seconds: float) -> dict[str, Any]:
    began, command = time.monotonic(), [sys.executable, "-m", "benchmarks.gpu_check.parts", json.dumps(asdict(check))]
    with check.log.open("a") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
    code = _wait(process, seconds)
    check.require(code is not None, f"It was stopped after {seconds:g} s. --seconds gives it longer.")
    check.require(not code, f"Its process ended with status {code}.")
    findings = check.findings
    result = {"status": _status(code, findings), "seconds": round(time.monotonic() - began, 1), **findings}
    if "problems" in findings:
        result["log"] = check.log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
    return result


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    """None at the time limit. torchrun's ranks are outside the process group, but they follow their parent."""
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGUSR1)
        time.sleep(0.5)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _status(code: int | None, findings: dict[str, Any]) -> str:
    if code is None:
        return "timed out"
    if "problems" in findings:
        return "failed"
    return "skipped" if findings.get("skipped") else "passed"
