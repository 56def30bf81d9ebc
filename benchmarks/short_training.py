"""Part of `make gpu-check`: ten steps on a 0.5B model in bfloat16 must have finite gradients and move the policy."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.random_qwen import save_random_qwen
from exp.run import main
from exp.runs.files import read_rows
from exp.runs.folder import RunFolder


def low_ids(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(token < 50_000 for token in ids) / len(ids) for ids in completion_ids]


def check(overrides: list[str]) -> str | None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch) / "run")
        model = save_random_qwen(Path(scratch) / "model")
        reward = ["reward=custom", "reward.custom.function=benchmarks.short_training.low_ids"]
        if main([f"run_dir={folder.path}", f"model.path={model}", "model.dtype=bfloat16", *reward, *overrides]):
            return "The training failed."
        rows = list(read_rows(folder.metrics))
    if not all(row["grad_norm"] and 0 <= row["kl"] < 10 for row in rows):
        return f"Gradients or KL are not finite and sensible: {rows}"
    return None if rows[-1]["kl"] > rows[0]["kl"] else "The policy did not move."


if __name__ == "__main__":
    sys.exit(check(["hardware.processes=1", "trainer.max_steps=10", *sys.argv[1:]]))
