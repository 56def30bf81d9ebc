"""What a run is expected to need, set against what its hardware has."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from exp.config.schema import RunConfig
from exp.training.estimates.hours import Work

Downloads = Sequence[Callable[[], str]]  # each fetches one model's weights, and returns its name
_GB = 1e9
_GIB = 2**30  # what a "GB" of RAM or of a GPU is


@dataclass(frozen=True)
class Needs:
    """In bytes, by part. Sampling and the update take turns, so only the larger one counts."""

    resident: dict[str, float] = field(default_factory=dict)
    sampling: dict[str, float] = field(default_factory=dict)
    update: dict[str, float] = field(default_factory=dict)
    offloaded: float = 0  # to the node's RAM, by each rank
    checkpoint: float = 0
    final_model: float = 0
    downloads: Downloads = ()
    work: Work | None = None  # from which its time is estimated
    sampler: dict[str, float] = field(default_factory=dict)  # all that each of `hardware.samplers` holds

    @property
    def parts(self) -> dict[str, float]:
        phases = (self.resident | self.sampling, self.resident | self.update, self.sampler)
        return max(phases, key=lambda parts: sum(parts.values()))

    @property
    def peak(self) -> float:
        return sum(self.parts.values())


def describe_needs(needs: Needs, config: RunConfig) -> list[tuple[str, str]]:
    if not needs.resident:
        return [("memory", "this algorithm gives no estimate"), *_describe_disk(needs, config)]
    capacity = device_capacity(config)
    available = f", of {capacity / _GB:.1f} GB" if capacity else ""
    lines = [("memory", f"about {needs.peak / _GB:.1f} GB for each device{available}")]
    phases = {"throughout": needs.resident, "sampling": needs.sampling, "updating": needs.update}
    phases["on a sampler"] = needs.sampler
    for phase, parts in phases.items():
        if listed := ", ".join(f"{name} {size / _GB:.2f}" for name, size in parts.items() if size >= 5e6):
            lines.append(("", f"{phase}: {listed}"))
    if needs.offloaded:
        lines.append(("", f"offloaded: {_offloaded(needs, config) / _GB:.1f} GB of each node's RAM"))
    return lines + _describe_disk(needs, config)


def _describe_disk(needs: Needs, config: RunConfig) -> list[tuple[str, str]]:
    if not needs.checkpoint:
        return []
    disk = f"up to {_disk(needs, config) / _GB:.2f} GB, at {needs.checkpoint / _GB:.2f} GB a checkpoint"
    growth = "" if config.trainer.get("save_total_limit") else " and growing, without trainer.save_total_limit"
    return [("disk", f"{disk}{growth}; {_free_disk(config) / _GB:.0f} GB are free")]


def shortfalls(needs: Needs, config: RunConfig) -> list[str]:
    problems = []
    if (capacity := device_capacity(config)) and needs.peak > capacity:
        head = f"Each device needs about {needs.peak / _GB:.1f} GB and has {capacity / _GB:.1f}. What would help most:"
        problems.append("\n  ".join([head, *_remedies(needs, config)]))
    if (ram := _node_memory(config)) and _offloaded(needs, config) > ram:
        problems.append(
            f"Offloading takes about {_offloaded(needs, config) / _GB:.0f} GB of a node's {ram / _GB:.0f} GB of RAM. "
            "Raise hardware.memory_gb or hardware.nodes."
        )
    if (disk := _disk(needs, config)) > (free := _free_disk(config)):
        problems.append(
            f"Checkpoints take up to {disk / _GB:.0f} GB, and {free / _GB:.0f} GB are free. "
            "Lower trainer.save_total_limit, or choose another output_root."
        )
    return problems


def _remedies(needs: Needs, config: RunConfig) -> list[str]:
    """For each part, largest first, the next step that is still open."""
    model, deepspeed = config.model, config.hardware.deepspeed
    is_whole = not deepspeed.shards("weights")
    can_shard, on_gpu = config.hardware.world_size > 1 and is_whole, config.hardware.device == "cuda"
    shard = (can_shard and not model.quantization, "hardware/deepspeed=zero3")
    lora = (not model.lora, "train an adapter (model.lora.r=16)")
    steps = {
        "weights": [shard, lora, (not model.quantization and is_whole, "model.quantization=4bit")],
        "optimizer": [
            shard,
            (on_gpu and not deepspeed.offloads("optimizer"), "hardware/deepspeed=zero3_offload"),
            lora,
        ],
        "gradients": [shard, lora],
        "reference": [(True, "no KL penalty (trainer.beta=0 or trainer.kl_coef=0), or an adapter (model.lora.r=16)")],
        "teacher": [shard, (True, "a smaller algo.teacher")],
        "weights with their adapter added": [(not model.gradient_checkpointing, "model.gradient_checkpointing=true")],
        "critic": [(True, "algo.critic=head")],
        "reward models": [(True, "a smaller reward model")],
        "gathered weights": [(True, "trainer.use_vllm=true, or trainer.ds3_gather_for_generation=false")],
        "vLLM": [
            (config.hardware.samplers > 0, "a lower trainer.vllm_gpu_memory_utilization"),
            (not config.trainer.get("vllm_enable_sleep_mode"), "trainer.vllm_enable_sleep_mode=true"),
            (True, "a lower trainer.vllm_gpu_memory_utilization, or trainer.vllm_mode=server"),
        ],
        "cache": [(True, "a lower algo.max_rows or trainer.max_completion_length")],
        "activations": [
            (not model.gradient_checkpointing, "model.gradient_checkpointing=true"),
            (True, "a lower algo.token_budget, or for a mixture of experts, trainer.per_device_train_batch_size"),
        ],
    }
    if needs.parts == needs.sampler:  # which holds the model whole
        steps["weights"] = [(not model.quantization and is_whole, "model.quantization=4bit")]
    largest = sorted(needs.parts.items(), key=lambda part: -part[1])
    remedies = [
        (name, size, next((text for open_, text in steps.get(name, []) if open_), None)) for name, size in largest
    ]
    lines = [f"{name}, {size / _GB:.1f} GB: {text}" for name, size, text in remedies if text and size > needs.peak / 20]
    return [*lines[:3], "or a smaller model, or larger devices"]


def _node_memory(config: RunConfig) -> float | None:
    if config.hardware.memory_gb:
        return config.hardware.memory_gb * _GIB
    return psutil.virtual_memory().total if config.launcher.name == "local" else None


def device_capacity(config: RunConfig) -> float | None:
    hardware = config.hardware
    if hardware.device == "cuda":
        return hardware.gpu_memory_gb and hardware.gpu_memory_gb * _GIB
    return (ram := _node_memory(config)) and ram / (hardware.processes or 1)


def _offloaded(needs: Needs, config: RunConfig) -> float:
    return needs.offloaded * (config.hardware.processes or 1)


def _disk(needs: Needs, config: RunConfig) -> float:
    """The newest checkpoint is written before the oldest goes."""
    if config.trainer.get("save_strategy") == "no":
        return needs.checkpoint + needs.final_model  # a stop still saves
    best = config.checkpoint.keep_best and config.eval.every is not None
    return needs.checkpoint * ((config.trainer.get("save_total_limit") or 1) + best + 1) + needs.final_model


def _free_disk(config: RunConfig) -> float:
    path = Path(config.run_dir or config.output_root).expanduser().resolve()
    return shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists())).free
