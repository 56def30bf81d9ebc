"""Check exp on this machine's GPU, downloading nothing, and write the findings to one JSON file."""

# This process imports only the standard library, so that it can report a host on which the rest fails to import.
import argparse
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.check import Check
from benchmarks.gpu_check.parts import PARTS, matching
from benchmarks.gpu_check.process import install_wheels, part_environment, run_part


def main(arguments: Sequence[str] | None = None) -> int:
    options = _options(arguments)
    deadline = time.monotonic() + options.total_seconds
    if not options.rehearse:
        _require_a_gpu()
    scratch = Path(tempfile.mkdtemp(prefix="gpu-check-"))
    try:
        statuses = _run_parts(options, scratch, deadline)
    finally:
        if options.keep:
            print(f"The models, runs and logs are in {scratch}")
        else:
            shutil.rmtree(scratch, ignore_errors=True)
    print(f"{statuses.count('passed')} of {len(statuses)} parts passed. The findings are in {options.out}")
    return 0 if set(statuses) <= {"passed", "skipped"} else 1


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"names, or their first words; by default all: {', '.join(PARTS)}")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="use these ahead of the host's packages")
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu-check.json"), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=470, help="a part is stopped after this long (%(default)s)")
    parser.add_argument("--total-seconds", type=float, default=3600, help="and the whole check (%(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny models")
    parser.add_argument("--keep", action="store_true", help="keep the temporary folder with the runs and logs")
    options = parser.parse_intermixed_args(arguments)
    if problem := _problem(options):
        parser.error(problem)
    options.parts = list(dict.fromkeys(name for word in options.parts for name in matching(word))) or list(PARTS)
    return options


def _problem(options: argparse.Namespace) -> str | None:
    if unknown := [word for word in options.parts if not matching(word)]:
        return f"there is no part {unknown[0]}. Choose from: {', '.join(PARTS)}"
    if min(options.seconds, options.total_seconds) <= 0:
        return "--seconds and --total-seconds must be above 0"
    if options.wheels and not any(options.wheels.glob("*.whl")):
        return f"--wheels {options.wheels} holds no wheels. Gather them with `make gpu-wheels`."
    try:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        if options.out.is_dir():
            return f"--out {options.out} is a folder. Name a file."
    except OSError as error:
        return f"--out {options.out}: can't make its folder ({error.strerror})"
    return None


def _require_a_gpu() -> None:
    probe = "import torch; torch.cuda.is_available() or exit('torch sees none')"
    if (result := subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)).returncode:
        reason = next(reversed(result.stderr.strip().splitlines()), "torch crashed")
        sys.exit(f"{sys.executable} can use no CUDA GPU: {reason}.\nTo try the check on a CPU, add --rehearse.")


def _run_parts(options: argparse.Namespace, scratch: Path, deadline: float) -> list[str]:
    parts: dict[str, dict[str, Any]] = {name: {"status": "not run"} for name in options.parts}
    report = {"started": datetime.now(UTC).isoformat(timespec="seconds"), "rehearsal": options.rehearse, "parts": parts}
    _save(report, options.out)
    environment = part_environment(scratch, options.wheels and install_wheels(options.wheels, scratch / "packages"))
    if options.rehearse:
        environment["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from more, and on a busy machine lose much
    for name in parts:
        seconds, limit = min((options.seconds, "--seconds"), (deadline - time.monotonic(), "--total-seconds"))
        if seconds <= 0:
            print(f"The rest were not run: the check has had its {options.total_seconds:g} s (--total-seconds).")
            break
        check = Check(name, str(scratch), "cpu" if options.rehearse else "cuda", tiny=options.rehearse)
        for result in run_part(check, environment, seconds, limit):
            parts[name] = result
            _save(report, options.out)
        print(f"{name:<22}{result['status']:<11}{result['seconds']:>4.0f} s  {result.get('summary', '')}", flush=True)
        for problem in result.get("problems", []):
            print(f"    {problem}", flush=True)
        if result["status"] == "stopped":
            break
    return [result["status"] for result in parts.values()]


def _save(report: dict[str, Any], out: Path) -> None:
    """All at once, since this process may be killed at any time."""
    partial = out.with_name(f"{out.name}.partial")
    partial.write_text(json.dumps(report, indent=2))
    partial.replace(out)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part is stopped too
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("The check was stopped. Its file has what the parts had found.")
