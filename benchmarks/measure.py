"""One measurement, in a process of its own so that its peak memory is its own.

python -m benchmarks.measure TRIAL_JSON
"""

import json
import os
import resource
import statistics
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Trial:
    runner: str  # a module of this package, with a `run(trial)` that returns one dict of seconds for each step
    workload: str
    model: str
    device: str
    folder: str  # holds the replies of its first run of exp, which the later runs replay
    steps: int
    prompts: int = 2
    settings: dict[str, Any] = field(default_factory=dict)
    source: str | None = None  # holds another `exp` to import
    python: str = sys.executable

    @property
    def is_ours(self) -> bool:
        return not self.source and "micro_batch" not in self.settings  # which only TRL is given

    @property
    def record(self) -> Path:
        return Path(self.folder) / "batches.jsonl"

    @property
    def draws(self) -> Path:
        return Path(self.folder) / "draws.json"

    def forget_replies(self) -> None:
        self.record.unlink()
        self.draws.unlink(missing_ok=True)

    @property
    def reward_model(self) -> Path:
        return Path(self.folder) / "reward_model"

    def batches(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.record.read_text().splitlines()][: self.steps]


@dataclass(frozen=True)
class Result:
    step: float
    sampling: float
    reward: float
    reply_tokens: float  # a step
    peak_gb: float
    other_replies: float = 0  # the share of its steps whose replies were not the recorded ones

    @property
    def update(self) -> float:
        return self.step - self.sampling - self.reward


def measure(trial: Trial) -> Result | None:
    """None if the trial ran out of memory."""
    command = [trial.python, "-m", "benchmarks.measure", json.dumps(asdict(trial))]
    environment = {**os.environ, "PYTHONPATH": trial.source} if trial.source else None
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode == -9 or "OutOfMemoryError" in process.stderr:
        return None
    if process.returncode:
        sys.exit(f"{trial.runner} failed:\n{process.stderr[-3000:]}")
    return Result(**json.loads(process.stdout.splitlines()[-1]))


def _main() -> None:
    import importlib

    trial = Trial(**json.loads(sys.argv[1]))
    if trial.is_ours:  # as its commands do, before torch is imported
        importlib.import_module("exp.worker.process").prepare_libraries()
    import torch

    steps = importlib.import_module(f"benchmarks.{trial.runner}").run(trial)
    timed = steps[1:] or steps  # the first step warms up
    means = {name: statistics.fmean(step[name] for step in timed) for name in timed[0]}
    in_ram = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if trial.device == "cuda" else in_ram
    print(json.dumps({**means, "peak_gb": peak / 1e9}))


if __name__ == "__main__":
    _main()
