"""What vLLM is started with and asked for. All of it is known before it starts, so a dry run can say it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedConfig
from trl import GRPOConfig

from exp.config.schema import RunConfig
from exp.errors import UserError
from exp.models.adapter import has_tied_head
from exp.rollout.cache_size import cache_bytes_per_token
from exp.rollout.scorer import language_model
from exp.rollout.settings import Sampling
from exp.tasks.part import Part
from exp.tasks.task import Task
from exp.training.experience.vllm.weights import PolicyWeights

MOST_CANDIDATES = 512  # vLLM says which tokens a filter left only under a top_k
_CORRECTION = "vllm_importance_sampling_correction"
_OPEN_TOKENS = 8192  # for text whose length is not known beforehand: an environment's, or a curriculum's
_WORKSPACE = 2e9  # bytes of activations and CUDA graphs, which vLLM takes out of its share before the cache
_LEAST_CACHE, _LARGEST_SHARE = 0.1, 0.9  # of a GPU
_SAMPLERS_SHARE = 0.8  # the rest is for weights that arrive, and for adding an adapter to them


def check_vllm(trainer: Mapping[str, Any], config: RunConfig) -> None:
    if not trainer.get("use_vllm"):
        return
    temperatures = {"trainer.temperature": trainer.get("temperature", 1), "eval.temperature": config.eval.temperature}
    for name, temperature in temperatures.items():
        if temperature > 2:
            raise UserError(f"{name}={temperature}, but vLLM takes at most 2. Lower it.")
    if config.model.quantization == "8bit":
        raise UserError("vLLM can't be given model.quantization=8bit's weights. Use 4bit, or null.")
    if not 0 < trainer.get("vllm_gpu_memory_utilization", 1) <= 1:
        raise UserError("trainer.vllm_gpu_memory_utilization is a share of a GPU. Set it above 0 and at most 1.")
    gpus, ranks = trainer.get("vllm_tensor_parallel_size", 1), config.hardware.world_size
    if is_colocated(trainer) and (gpus < 1 or ranks % gpus):
        raise UserError(f"trainer.vllm_tensor_parallel_size={gpus} must divide the number of processes, {ranks}.")


def is_colocated(trainer: Mapping[str, Any]) -> bool:
    return trainer.get("vllm_mode", "colocate") == "colocate"


def with_vllm_defaults(trainer: Mapping[str, Any], argument_class: type) -> dict[str, Any]:
    """The correction needs the distribution that vLLM really drew from."""
    if not (trainer.get("use_vllm") and trainer.get(_CORRECTION, getattr(argument_class, _CORRECTION, False))):
        return dict(trainer)
    if trainer.get("repetition_penalty", 1) != 1:  # which vLLM's probabilities include, and the trainer's don't
        return {_CORRECTION: False, **trainer}
    is_filtered = trainer.get("top_p", 1) < 1 or trainer.get("min_p") or is_structured(trainer)
    return {**trainer, "top_k": trainer.get("top_k") or MOST_CANDIDATES} if is_filtered else dict(trainer)


def is_structured(trainer: Mapping[str, Any]) -> bool:
    extra = trainer.get("generation_kwargs") or {}
    return bool(trainer.get("vllm_structured_outputs_regex") or "structured_outputs" in extra)


def request_settings(sampling: Sampling) -> dict[str, Any]:
    """Under the names of vLLM's `SamplingParams`. A server would fill any that we leave out from the model's files."""
    return {
        **{name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p", "repetition_penalty")},
        "min_p": sampling.min_p or 0.0,
        "max_tokens": sampling.max_new_tokens,
        "stop_token_ids": sorted(sampling.end_ids),
        "stop": list(sampling.stop_strings),
        "skip_special_tokens": False,  # a stop string may hold one
        "spaces_between_special_tokens": False,
        "logprobs": 0,  # those of the sampled tokens alone
        **sampling.extra,
    }


def context_length(task: Task) -> int:
    """vLLM won't start unless one sequence of this length fits its cache, and a model's whole context seldom does."""
    config = task.job.config
    needed = task.longest_sequence + (_OPEN_TOKENS if task.is_open_ended else 0)
    wanted = config.trainer.get("vllm_max_model_length") or needed
    return min(wanted, task.policy.context_length or wanted)


def within_context(task: Task) -> Task:
    """Episodes end where vLLM's context does, as they otherwise do at the model's."""
    return task.with_each_part(partial(_with_context, context_length(task)))


def _with_context(context: int, part: Part) -> Part:
    reply = part.settings.reply_limit
    if part.splits.longest_prompt + reply > context:
        raise UserError(
            f"trainer.vllm_max_model_length={context} can't hold a prompt of {part.splits.longest_prompt} tokens and a "
            f"reply of {reply}. Raise it, or remove it."
        )
    return replace(part, collector=replace(part.collector, room=context - reply))


@dataclass(frozen=True)
class VLLMMemory:
    """Of a colocated vLLM, in bytes on each GPU."""

    weights: float
    sequence: float  # the cache of one that fills the context
    capacity: float | None  # the GPU's
    given_share: float | None

    @classmethod
    def of(cls, task: Task, policy: nn.Module) -> "VLLMMemory":
        model, trainer, dtype = task.policy.architecture, task.job.config.trainer, task.policy.precision.compute
        gpus = trainer.get("vllm_tensor_parallel_size", 1)
        sequence = _cached_tokens(model, context_length(task)) * cache_bytes_per_token(model, dtype, gpus)
        weights = sum(map(math.prod, PolicyWeights(policy, dtype).shapes.values())) * dtype.itemsize / gpus
        usual = _SAMPLERS_SHARE if task.job.config.hardware.samplers else None
        return cls(weights, sequence, _gpu_bytes(task), trainer.get("vllm_gpu_memory_utilization", usual))

    @property
    def share(self) -> float:
        """TRL's default, unless the model needs more."""
        if self.given_share or not self.capacity:
            return self.given_share or GRPOConfig.vllm_gpu_memory_utilization
        needed = (self.weights + _WORKSPACE + max(self.sequence, _LEAST_CACHE * self.capacity)) / self.capacity
        return min(max(GRPOConfig.vllm_gpu_memory_utilization, math.ceil(100 * needed) / 100), _LARGEST_SHARE)

    @property
    def total(self) -> float:
        """vLLM fills its share with cache. Where the share's size is unknown, this is the least that would do."""
        return self.share * self.capacity if self.capacity else self.weights + self.sequence

    @property
    def sequences(self) -> int:
        return max(0, int((self.total - self.weights - _WORKSPACE) / self.sequence))


def _cached_tokens(model: PreTrainedConfig, context: int) -> float:
    """The mean over layers, of which those with a window or with linear attention keep few."""
    kinds = getattr(model, "layer_types", None) or ["full_attention"]
    kept = {"linear_attention": 0, "sliding_attention": min(context, getattr(model, "sliding_window", None) or context)}
    return max(context, sum(kept.get(kind, context) for kind in kinds)) / len(kinds)


def _gpu_bytes(task: Task) -> float | None:
    hardware, device = task.job.config.hardware, task.job.device
    if device.type == "cuda":  # a preset's figure may be another model's of the same GPU
        return torch.cuda.get_device_properties(device).total_memory
    return hardware.gpu_memory_gb * 2**30 if hardware.device == "cuda" and hardware.gpu_memory_gb else None


def plan_vllm(task: Task, policy: nn.Module, argument_class: type) -> list[tuple[str, str]]:
    """Lines for the plan. Refuses a model that vLLM couldn't hold."""
    given = task.job.config.trainer
    if not given.get("use_vllm"):
        return []
    _check_model(task, policy)
    trainer = with_vllm_defaults(given, argument_class)
    lines = _describe_memory(task, policy) if is_colocated(trainer) else [("vllm", "on its server")]
    lines.append(("", f"a prompt and its reply have at most {context_length(task)} tokens"))
    if task.job.config.model.lora and task.policy.precision.compute != torch.float32:
        lines.append(("", "the adapter is added to its weights with stochastic rounding, which keeps small updates"))
    if trainer.get("top_k") != given.get("top_k"):
        lines.append(("note", f"trainer.top_k is {MOST_CANDIDATES}, since correcting for vLLM's filters takes one"))
    if trainer.get(_CORRECTION) != given.get(_CORRECTION):
        lines.append(("note", "vLLM's probabilities include trainer.repetition_penalty, so its correction is off"))
    return lines


def _check_model(task: Task, policy: nn.Module) -> None:
    inner = language_model(policy)
    if isinstance(inner.get_input_embeddings(), LoraLayer) and has_tied_head(inner):
        raise UserError("vLLM would add the embeddings' adapter to the output layer too. Change model.lora.targets.")
    if is_colocated(task.job.config.trainer) and getattr(task.policy.source.read_config(), "quantization_config", None):
        raise UserError("vLLM would load model.path quantized, and could take no update. Name an unquantized release.")


def _describe_memory(task: Task, policy: nn.Module) -> list[tuple[str, str]]:
    memory = VLLMMemory.of(task, policy)
    place = "on the samplers" if task.job.config.hardware.samplers else "colocated"
    line = f"{place}, in {memory.share:g} of each device's memory"
    if not memory.capacity:
        return [("vllm", line)]
    fix = "Raise trainer.vllm_gpu_memory_utilization or vllm_tensor_parallel_size, or set trainer.vllm_mode=server."
    if memory.weights > memory.total:
        raise UserError(f"vLLM's weights take {memory.weights / 1e9:.1f} GB of its {memory.total / 1e9:.1f}. {fix}")
    if not memory.sequences:
        raise UserError(f"vLLM has no room beside its weights for a sequence of {context_length(task)} tokens. {fix}")
    return [("vllm", f"{line}, with a cache for about {memory.sequences} sequences of full length")]
