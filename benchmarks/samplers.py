"""`python -m benchmarks.samplers`: a sampler beside a trainer, with a lag of 1, against one process on all cores.

A lagged run samples other replies, so the two are compared by reply tokens a second.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.workloads import GROUP_SIZE, WORKLOADS
from exp.runs.files import rows_from

_SIDES = {"one process": ["hardware.processes=1"], "a sampler, lag 1": ["hardware.samplers=1", "algo.lag=1"]}
_PROMPTS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workload", choices=["long", "chat"], default="long")
    parser.add_argument("--steps", type=int, default=4, help="that are timed, between a first and a last that are not")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    print(f"{'':<20}{'s/step':>8}{'sampling':>10}{'reply tokens':>14}{'a second':>10}")
    ratios = []
    for _ in range(options.turns):
        alone, apart = (_tokens_a_second(name, options) for name in _SIDES)
        ratios.append(apart / alone)
    print(f"Speed-up: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def _tokens_a_second(side: str, options: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "exp.run", "hardware=cpu", *_settings(options, folder), *_SIDES[side]]
        if (process := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(process.stderr)
        timed = list(rows_from(Path(folder) / "metrics.jsonl", 1))[1:-1]
    names = ("time/step", "time/sampling", "completions/mean_length")
    step, sampling, length = (statistics.fmean(row[name] for row in timed) for name in names)
    tokens = length * _PROMPTS * GROUP_SIZE
    print(f"{side:<20}{step:>8.2f}{sampling:>10.2f}{tokens:>14.0f}{tokens / step:>10.1f}", flush=True)
    return tokens / step


def _settings(options: argparse.Namespace, folder: str) -> list[str]:
    settings = {
        "run_dir": folder,
        "model.path": options.model,
        "dataset._target_": "benchmarks.workloads.prompts",
        "dataset.workload": options.workload,
        "dataset.model": options.model,
        "dataset.count": _PROMPTS * (options.steps + 2) + 2,
        "dataset.eval_size": 2,
        "eval.samples": 1,
        "eval.max_new_tokens": 1,
        "reward": "custom",
        "reward.custom.function": "benchmarks.workloads.reward",
        "trainer.max_completion_length": WORKLOADS[options.workload].new_tokens,
        "trainer.max_steps": options.steps + 2,
        "trainer.num_generations": GROUP_SIZE,
        "trainer.per_device_train_batch_size": GROUP_SIZE,
        "trainer.gradient_accumulation_steps": _PROMPTS,
        "trainer.learning_rate": 1e-6,
        "trainer.beta": 0,
        "trainer.save_strategy": "no",
    }
    return [f"{key}={value}" for key, value in settings.items()]


if __name__ == "__main__":
    main()
