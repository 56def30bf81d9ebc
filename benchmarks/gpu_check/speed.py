"""A GRPO step's time against stock TRL's on the same tokens, and the sampled tokens a second.

Both run on one GPU, and TRL replays the tokens that exp drew. Each figure is from one run. A missed target is
reported, and fails nothing.
"""

import os
from dataclasses import asdict, dataclass, replace
from typing import Any

from benchmarks.gpu_check.check import Check
from benchmarks.gpu_check.runs import record_paths
from benchmarks.gpu_check.shapes import saved_model
from benchmarks.measure import Result, Trial, measure
from exp.patching import environment

_TARGET_SPEEDUP = 3
_TARGET_TOKENS_PER_SECOND = {"0.5b": 10_000}  # on an H100


@dataclass(frozen=True)
class Size:
    prompts: int
    steps: int  # of several, the first warms up and is not counted
    trl_steps: int
    trl_micro_batch: int


# Chosen to fit 80 GB and the time limit. Trying TRL's micro-batches would cost a whole generation for each.
_SIZES = {
    ("0.5b", "gpu-256"): Size(8, 4, 4, 32),
    ("0.5b", "gpu-2048"): Size(8, 3, 2, 4),
    ("4b", "gpu-256"): Size(8, 3, 3, 8),
    ("4b", "gpu-2048"): Size(4, 2, 1, 2),
    ("4b", "system"): Size(8, 4, 4, 4),
    ("4b", "episodes"): Size(8, 3, 3, 4),
}
_TINY = Size(2, 2, 2, 8)


def run(check: Check, shape: str, workload: str) -> None:
    size = _TINY if check.tiny else _SIZES[shape, workload]
    workload = "gpu-tiny" if check.tiny and workload.startswith("gpu-") else workload
    model = saved_model(check, shape)
    trial = Trial("gpu_check.run_exp", workload, model, check.device, str(check.folder), size.steps, size.prompts)
    ours = _on_one_gpu(trial)
    record_paths(check, (check.folder / "terminal").read_text())
    if ours is None:
        raise RuntimeError("exp ran out of memory")
    rate = _figures(ours)["sampled_tokens_per_second"]
    targets = {}
    if shape in _TARGET_TOKENS_PER_SECOND:
        targets["sampled_tokens_per_second"] = _against(rate, _TARGET_TOKENS_PER_SECOND[shape])
    check.record(summary=f"{ours.step:.2f} s a step", size=asdict(size), exp=_figures(ours), targets=targets)

    trl = _measure_trl(check, replace(trial, runner="gpu_check.run_trl", steps=size.trl_steps), size.trl_micro_batch)
    targets["speedup"] = _against(trl.step / ours.step, _TARGET_SPEEDUP)
    check.record(summary=f"{ours.step:.2f} s a step, TRL {trl.step:.2f} s; {_summary(targets)}", targets=targets)


def _measure_trl(check: Check, trial: Trial, micro_batch: int) -> Result:
    for rows in (micro_batch, micro_batch // 2):
        settings = {"micro_batch": rows, "dtype": "bfloat16"}
        if result := _on_one_gpu(replace(trial, settings=settings)):
            check.record(trl=_figures(result) | settings)
            return result
    raise RuntimeError("stock TRL ran out of memory, at half the micro-batch too")


def _on_one_gpu(trial: Trial) -> Result | None:
    """TRL would spread its model over all that it sees."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with environment({**os.environ, "CUDA_VISIBLE_DEVICES": first}):
        return measure(trial)


def _figures(result: Result) -> dict[str, float]:
    rate = result.reply_tokens / result.sampling
    return {**asdict(result), "update": result.update, "sampled_tokens_per_second": rate}


def _against(measured: float, target: float) -> dict[str, Any]:
    return {"measured": measured, "target": target, "met": measured >= target}


def _summary(targets: dict[str, dict[str, Any]]) -> str:
    return "; ".join(
        f"{name.replace('_', ' ')} {figure['measured']:,.1f} (target {figure['target']:,})"
        for name, figure in targets.items()
    )
