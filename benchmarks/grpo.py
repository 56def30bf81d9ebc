"""`make bench`: exp against stock TRL at its best, on the same tokens."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.measure import Result, Trial, measure
from benchmarks.random_qwen import save_random_qwen
from benchmarks.workloads import GROUP_SIZE, WORKLOADS

_HEADER = (
    f"{'':<34}{'s/step':>8}{'sampling':>10}{'reward':>8}{'update':>8}{'reply tokens':>14}{'a second':>10}{'peak GB':>9}"
)
_FRUGAL = {"model.gradient_checkpointing": True}
_MOST_TOKENS_ON_CPU = 4500  # in one of TRL's micro-batches; more would not fit in 16 GB


def show(label: str, result: Result | None) -> None:
    if result is None:
        print(f"{label:<34}out of memory", flush=True)
        return
    seconds = f"{result.step:>8.2f}{result.sampling:>10.2f}{result.reward:>8.2f}{result.update:>8.2f}"
    tokens = f"{result.reply_tokens:>14.0f}{result.reply_tokens / result.step:>10.1f}"
    print(f"{label:<34}{seconds}{tokens}{result.peak_gb:>9.2f}", flush=True)


def required(trial: Trial, label: str) -> Result:
    result = measure(trial)
    show(label, result)
    return result or sys.exit(1)


def compare(ours: Trial) -> None:
    shape = WORKLOADS[ours.workload]
    print(f"\n{ours.workload}: {ours.prompts} prompts of {shape.prompt_tokens} tokens x {GROUP_SIZE} samples, ", end="")
    print(f"at most {shape.new_tokens} new tokens\n{_HEADER}")
    required(replace(ours, steps=1, settings=_FRUGAL), "  one step of exp: ckpt")
    exp = required(ours, "exp")
    probes = _probe_trl(ours)
    best, _ = min(probes, key=lambda probe: probe[1].update)  # sampling is the same under all of them
    trl = required(replace(best, steps=ours.steps), f"TRL at its best: {_label(best)}")
    lowest = min(result.peak_gb for _, result in probes)
    print(f"=> {trl.step / exp.step:.2f}x as fast; {exp.peak_gb / lowest:.2f}x TRL's lowest peak memory")


def _probe_trl(ours: Trial) -> list[tuple[Trial, Result]]:
    """One step at each micro-batch size, and at the most frugal setting."""
    shape, probes = WORKLOADS[ours.workload], []
    for micro_batch, checkpointing in [(1, True), (1, False), (2, False), (4, False), (16, False)]:
        if ours.device == "cpu" and micro_batch * (shape.prompt_tokens + shape.new_tokens) > _MOST_TOKENS_ON_CPU:
            continue
        settings = {"micro_batch": micro_batch, "checkpointing": checkpointing}
        trial = replace(ours, runner="run_trl", steps=1, settings=settings)
        result = measure(trial)
        show(f"  one step of TRL: {_label(trial)}", result)
        probes += [(trial, result)] if result else []
    return probes


def _label(trial: Trial) -> str:
    return f"batch {trial.settings['micro_batch']}{', ckpt' if trial.settings['checkpointing'] else ''}"


def scaling(ours: Trial) -> None:
    print(f"\nscaling: exp on the chat workload\n{_HEADER}")
    for prompts in (2, 6, 20):
        required(replace(ours, prompts=prompts, steps=2), f"{prompts} prompts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or random-qwen")
    parser.add_argument("--steps", type=int, default=3, help="the first warms up and is not counted")
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, "scaling"], default=[*WORKLOADS, "scaling"])
    options = parser.parse_args()
    for part in options.only:
        with tempfile.TemporaryDirectory() as folder:
            workload, model = "chat" if part == "scaling" else part, options.model
            if model == "random-qwen":
                model = save_random_qwen(Path(folder) / "model", mean_reply_length=24 if workload == "chat" else None)
            trial = Trial("run_exp", workload, model, options.device, folder, options.steps)
            (scaling if part == "scaling" else compare)(trial)


if __name__ == "__main__":
    main()
