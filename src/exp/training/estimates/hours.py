"""How long a run's work takes on its hardware, as a range, and how many of SLURM's jobs that is.

A pass through a model takes FLOPs / speed + bytes read / bandwidth + layers x overhead. `work.py` counts those, and
`assumptions.py` has the speeds. The one figure that is shown is the geometric mean of the range's ends. Downloads,
saving and the queue are not counted.
"""

import functools
import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING

from exp.config.schema import RunConfig
from exp.training.estimates.assumptions import CPU_BYTES_A_SECOND, EFFICIENCY, GPUS, LOADED_BYTES_A_SECOND

if TYPE_CHECKING:
    import torch

START = "starting"
_SECONDS_MEASURED = 0.15
_MEASURED_SHAPE = (512, 576, 1536)  # tokens, and a small model's weights


@dataclass(frozen=True)
class Cost:
    """To one device."""

    flops: float = 0
    bytes_read: float = 0
    decoded_layers: float = 0
    passed_layers: float = 0
    float32_flops: float = 0  # of a reward's model that keeps that precision, whatever the run's

    def in_float32(self) -> "Cost":
        return replace(self, flops=0, float32_flops=self.flops + self.float32_flops)

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: float) -> "Cost":
        return Cost(*(times * each for each in astuple(self)))


@dataclass(frozen=True)
class Work:
    """Of a whole run, whatever its devices' speed."""

    ends: Sequence[Mapping[str, Cost]]  # by phase: at the quick end of the range, then at the slow end
    dtype: "torch.dtype"
    loaded_bytes: float
    guesses: Sequence[str] = ()  # about the tokens
    uncounted: Sequence[str] = ()


@dataclass(frozen=True)
class Device:
    kind: str
    flops: float  # a second, in the run's precision
    bandwidth: float  # bytes a second
    float32_flops: float
    origin: str  # of these figures

    def seconds(self, work: Work, end: int) -> dict[str, float]:
        """By phase, at that end of the range."""
        products, memory, decoded, passed, start = (pair[end] for pair in astuple(EFFICIENCY[self.kind]))
        phases = {
            phase: (cost.flops / self.flops + cost.float32_flops / self.float32_flops) / products
            + cost.bytes_read / (memory * self.bandwidth)
            + cost.decoded_layers * decoded
            + cost.passed_layers * passed
            for phase, cost in work.ends[end].items()
        }
        return {START: start + work.loaded_bytes / LOADED_BYTES_A_SECOND[end], **phases}

    def describe(self) -> str:
        quick, slow = EFFICIENCY[self.kind].products
        return f"products at {slow:.0%} to {quick:.0%} of {self.origin}"


def describe_time(work: Work | None, config: RunConfig, job_seconds: float | None) -> list[tuple[str, str]]:
    """`job_seconds` is how long one of SLURM's jobs may work."""
    if work is None:
        return [("time", "this algorithm gives no estimate")]
    if isinstance(device := device_of(config, work.dtype), str):
        return [("time", f"not estimated: {device}")]
    quick, slow = (device.seconds(work, end) for end in (0, 1))
    overlaps = bool(config.hardware.samplers and config.algo.arguments.get("lag"))
    least, most = _in_all(quick, overlaps), _in_all(slow, overlaps)
    jobs = [
        _requeues(total, phases[START], job_seconds or math.inf) for total, phases in ((least, quick), (most, slow))
    ]
    basis = [*work.guesses, device.describe(), *["sampling while the other devices train"] * overlaps]
    total = f"about {_span(math.sqrt(least * most))}, likely {_span(least, most)}"
    if device.kind == "cuda":
        gpu_hours = (_rounded(seconds * config.hardware.devices / 3600) for seconds in (least, most))
        total += ", or {} to {} GPU-hours".format(*gpu_hours)
    return [
        ("time", total),
        ("", ", ".join(f"{phase} {_span(quick[phase], slow[phase])}" for phase in slow if slow[phase] > most / 200)),
        ("", f"it rests on {'; '.join(basis)}"),
        *([("", f"unknown, and not counted: {'; '.join(work.uncounted)}")] if work.uncounted else []),
        *(_describe_jobs(config, *jobs) if job_seconds else []),
    ]


def _in_all(phases: Mapping[str, float], overlaps: bool) -> float:
    """With `overlaps`, the shorter of sampling and learning passes during the other."""
    learning = phases.get("rewards", 0) + phases.get("updating", 0)
    return sum(phases.values()) - overlaps * min(phases.get("sampling", 0), learning)


def _requeues(total: float, start: float, job_seconds: float) -> float:
    """Each job starts anew."""
    return math.ceil((total - start) / (job_seconds - start)) - 1 if job_seconds > start else math.inf


def _describe_jobs(config: RunConfig, fewest: float, most: float) -> list[tuple[str, str]]:
    limit, allowed = f"launcher.time={config.launcher.time}", config.launcher.max_requeues
    if most == math.inf:
        return [("warning", f"a job may spend all of {limit} on starting. Raise it.")]
    if most <= 0:
        return [("", f"it fits in {limit}, with no requeue")]
    count = f"{fewest} to {most}" if fewest < most else f"{most}"
    lines = [("", f"at {limit}, that takes {count} requeue{'s' * (count != '1')}")]
    if most > allowed:
        stops = f"the run {'will likely' if fewest > allowed else 'may'} stop unfinished, though it can be resumed"
        lines.append(("warning", f"at launcher.max_requeues={allowed} {stops}. Raise that, or launcher.time."))
    return lines


def device_of(config: RunConfig, dtype: "torch.dtype") -> Device | str:
    """Or why its speed is unknown."""
    import torch

    hardware, is_here = config.hardware, config.launcher.name == "local"
    precision = str(dtype).removeprefix("torch.")
    if hardware.device == "cpu":
        if not is_here:
            return "the nodes' CPUs can't be measured from here. Try it on one of them, with launcher=local."
        processes, threads = hardware.processes or 1, torch.get_num_threads()
        share = min((hardware.threads or threads) / threads, 1 / processes)
        flops, in_float32 = (share * measured_flops(each, hardware.onednn) for each in (dtype, torch.float32))
        origin = f"the {flops / 1e9:.0f} GFLOP/s in {precision} just measured here"
        return Device("cpu", flops, CPU_BYTES_A_SECOND / processes, in_float32, origin)
    name = hardware.gpu or (torch.cuda.get_device_name() if is_here and torch.cuda.is_available() else "")
    plain = re.sub(r"(?<=rtx)[ _-]", "", name.lower())
    if not (gpu := next((gpu for gpu in GPUS if re.search(rf"{gpu}(?!\d)", plain)), None)):
        return f"there are no figures for {name or 'an unnamed GPU'}. They exist for hardware.gpu={', '.join(GPUS)}."
    in_16_bits, in_float32, bandwidth = GPUS[gpu]
    tflops = in_float32 if dtype.itemsize == 4 else in_16_bits
    origin = f"the {gpu}'s published {tflops:g} TFLOP/s in {precision}"
    return Device("cuda", tflops * 1e12, bandwidth * 1e9, in_float32 * 1e12, origin)


@functools.cache
def measured_flops(dtype: "torch.dtype", onednn: bool | None) -> float:
    """Of the quickest of many products, which other programs have disturbed least."""
    import torch

    from exp.models.onednn import onednn_products

    tokens, width, outputs = _MEASURED_SHAPE
    inputs, weights = torch.ones(tokens, width, dtype=dtype), torch.ones(outputs, width, dtype=dtype)
    times: list[float] = []
    with onednn_products(onednn):
        while len(times) < 2 or sum(times[1:]) < _SECONDS_MEASURED:  # the first builds the kernel
            began = time.perf_counter()
            torch.nn.functional.linear(inputs, weights)
            times.append(time.perf_counter() - began)
    return 2 * tokens * width * outputs / min(times)


def _span(*seconds: float) -> str:
    """One time or two, in the unit that suits the first."""
    unit, size = ("s", 1) if seconds[0] < 60 else ("min", 60) if seconds[0] < 3600 else ("h", 3600)
    return f"{' to '.join(dict.fromkeys(_rounded(each / size) for each in seconds))} {unit}"


def _rounded(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.10g}"
