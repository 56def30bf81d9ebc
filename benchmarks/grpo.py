"""GRPO: exp against stock TRL at its best, on the same tokens."""

from dataclasses import replace

from benchmarks.measure import Result, Trial, measure
from benchmarks.table import HEADER, compare_in_turns, required, show
from benchmarks.workloads import GROUP_SIZE, WORKLOADS

_MOST_TOKENS_ON_CPU = 4500  # in one of TRL's micro-batches; more would not fit in 16 GB


def compare(ours: Trial, with_ckpt: bool = True) -> None:
    shape = WORKLOADS[ours.workload]
    print(f"\n{ours.workload}: {ours.prompts} prompts of {shape.prompt_tokens} tokens x {GROUP_SIZE} samples, ", end="")
    print(f"at most {shape.new_tokens} new tokens\n{HEADER}")
    required(replace(ours, steps=1), "  one step of exp, for TRL to replay")
    probes = _probe_trl(ours)
    best, _ = min(probes, key=lambda probe: probe[1].update)  # sampling is the same under all of them
    print(f"TRL is fastest at {_label(best)}")
    lowest_peak_gb = min(result.peak_gb for _, result in probes)
    compare_in_turns(ours, replace(best, steps=ours.steps), lowest_peak_gb, with_ckpt=with_ckpt)


def _probe_trl(ours: Trial) -> list[tuple[Trial, Result]]:
    """One step at the most frugal setting, and at larger micro-batches until the update gets slower."""
    shape, probes = WORKLOADS[ours.workload], []
    for micro_batch, checkpointing in [(1, True), (1, False), (2, False), (4, False), (16, False)]:
        if ours.device == "cpu" and micro_batch * (shape.prompt_tokens + shape.new_tokens) > _MOST_TOKENS_ON_CPU:
            continue
        settings = {"micro_batch": micro_batch, "checkpointing": checkpointing}
        trial = replace(ours, runner="run_trl", steps=1, settings=settings)
        result = measure(trial)
        show(f"  one step of TRL: {_label(trial)}", result)
        if result is None:
            break
        probes.append((trial, result))
        if micro_batch > 1 and result.update > probes[-2][1].update:
            break
    return probes


def _label(trial: Trial) -> str:
    return f"batch {trial.settings['micro_batch']}{', ckpt' if trial.settings['checkpointing'] else ''}"


def scaling(ours: Trial) -> None:
    print(f"\nscaling: exp on the chat workload\n{HEADER}")
    for prompts in (2, 6, 20):
        required(replace(ours, prompts=prompts), f"{prompts} prompts")
