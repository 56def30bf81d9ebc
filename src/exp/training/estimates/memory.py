"""Estimate memory and disk from models that have shapes but no weights.

A device needs what stays throughout, plus the larger of sampling and updating. That assumes Adam, the longest prompt
in every row, and replies that reach the limit. Models that the user's reward code loads are not counted. On a CPU, with
SmolLM2-135M or distilgpt2, it came within 20% of `peak_memory_gb` in run.json. It has not been compared with a GPU's.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from transformers import PreTrainedModel

from exp.config.scale import BatchPlan, samples_per_prompt
from exp.config.schema import RunConfig
from exp.config.trainer import engine_of
from exp.models.lora import copied_bytes
from exp.rollout.cache_size import BYTES_FOR_A_LOGIT, AttentionProbe, cache_bytes_per_token
from exp.tasks.part import Part
from exp.tasks.task import Task
from exp.training.estimates.needs import Downloads, Needs
from exp.training.experience.vllm.settings import VLLMMemory, is_colocated
from exp.training.teacher import LOGITS_AT_ONCE

_RUNTIME = {"cpu": 0.85e9, "cuda": 1.5e9}  # imports and the heap's fragments; CUDA's context and NCCL's buffers
_DEEPSPEED_RUNTIME = 0.15e9
_QUANTIZED_BYTES = {"4bit": 0.55, "8bit": 1.0}
_BYTES_FOR_A_COMPARED_LOGIT = 48  # both models' log-probabilities in float32, their temporaries and gradients
_VLLM_TRANSFER = 2 * 2**30  # the buffers in which rank 0 sends weights to a server
_ADAM_BYTES = 8


@dataclass(frozen=True)
class TrainingSetup:
    batch: BatchPlan
    has_reference: bool
    critic: nn.Module | None = None  # with a trunk of its own
    balances_experts: bool = False
    teacher: PreTrainedModel | None = None


def estimate(task: Task, policy: nn.Module, training: TrainingSetup | None = None) -> Needs:
    config, shape = task.job.config, _ModelShape(task)
    hardware, deepspeed = config.hardware, config.hardware.deepspeed
    reward_models = [reward.model for reward in task.reward_models]
    runtime = _RUNTIME[hardware.device] + (_DEEPSPEED_RUNTIME if deepspeed.is_on else 0)
    weights = _weight_bytes(policy, task)
    in_float32 = not hardware.bf16
    rewards = sum(p.numel() * 4 if in_float32 else p.nbytes for model in reward_models for p in model.parameters())
    resident = {"runtime": runtime, "reward models": rewards}
    if training is None:
        resident["weights"] = weights
        return Needs(resident, {"cache": _evaluation_cache(task, sum(resident.values()))}, downloads=task.downloads)

    def share(what: Literal["optimizer", "gradients", "weights"]) -> float:
        return 1 / hardware.world_size if deepspeed.shards(what) else 1

    is_sharded = deepspeed.shards("weights")
    critic = _weight_bytes(training.critic, task) if training.critic else 0
    models = [model for model in (policy, training.critic) if model]
    trained = sum(p.numel() for model in models for p in model.parameters() if p.requires_grad)
    trained_bytes = _trained_weight_bytes(config, task.policy.precision.weights)
    # DeepSpeed steps a float32 copy of the weights, with a float32 gradient.
    optimizer = trained * (_ADAM_BYTES + (8 if deepspeed.is_on else 0)) * share("optimizer")
    frozen = {"weights": weights, "critic": critic, "reference": weights if training.has_reference else 0}
    update = {"activations": shape.activations(training)}
    if copies := sum(copied_bytes(model, config.model.gradient_checkpointing) for model in models):
        update["weights with their adapter added"] = copies
    if training.teacher:
        frozen["teacher"] = sum(weight.nbytes for weight in training.teacher.parameters())
        update["logits"] = LOGITS_AT_ONCE[hardware.device] * _BYTES_FOR_A_COMPARED_LOGIT
        resident["teacher's output layer"] = training.teacher.get_output_embeddings().weight.nbytes if is_sharded else 0
    sharded = {name: size * share("weights") for name, size in frozen.items()}
    states = {"optimizer": optimizer, "gradients": trained * trained_bytes * share("gradients")}
    offloaded = 0.0
    for what, parts in (("param", sharded), ("optimizer", states)):
        if hardware.device == "cuda" and hardware.deepspeed.offloads(what):  # type: ignore[arg-type]
            offloaded += sum(parts.values())
        else:
            resident |= parts
    saved, final = _saved_bytes(config, trained, task.policy.precision.weights, weights)
    if hardware.samplers:
        sampler = _sampler(task, policy, training.batch)
        return Needs(resident, {}, update, offloaded, saved, final, task.downloads, sampler=sampler)
    per_device = training.batch.per_generation // hardware.world_size
    engine = engine_of(config.trainer, is_sharded)
    sampling = {
        "gathered weights": weights if is_sharded and engine != "sharded" else 0,
        "copy for merging the adapter": weights * _merged_share(task),
    }
    taken = sum((resident | sampling).values())
    sampling["cache"] = max(_evaluation_cache(task, taken), shape.cache(per_device, training.batch.group_size, taken))
    if engine == "vllm":
        sampling = _vllm(task, policy)
        if is_colocated(config.trainer) and not config.trainer.get("vllm_enable_sleep_mode"):
            resident, sampling = resident | sampling, {}
    return Needs(resident, sampling, update, offloaded, saved, final, task.downloads)


def _sampler(task: Task, policy: nn.Module, batch: BatchPlan) -> dict[str, float]:
    config, weights = task.job.config, _weight_bytes(policy, task)
    parts = {"runtime": float(_RUNTIME[config.hardware.device])}
    if config.trainer.get("use_vllm"):
        return parts | _vllm(task, policy)
    parts |= {"weights": weights, "copy for merging the adapter": weights * _merged_share(task)}
    taken, rows = sum(parts.values()), -(-batch.per_generation // config.hardware.samplers)
    return parts | {
        "cache": max(_evaluation_cache(task, taken), _ModelShape(task).cache(rows, batch.group_size, taken))
    }


def _evaluation_cache(task: Task, taken: float) -> float:
    hardware = task.job.config.hardware

    def of(part: Part) -> float:
        samples = samples_per_prompt(part.settings.eval)
        rows = -(-len(part.splits.held_out) // (hardware.samplers or hardware.world_size)) * samples
        return _ModelShape(part).cache(rows, samples, taken)

    return max(map(of, task.parts.values()))


def _vllm(task: Task, policy: nn.Module) -> dict[str, float]:
    memory = VLLMMemory.of(task, policy)
    if is_colocated(task.job.config.trainer):
        return {"vLLM": memory.total}
    return {"weights on their way to vLLM": min(memory.weights, _VLLM_TRANSFER)}


def _weight_bytes(model: nn.Module, task: Task) -> float:
    total = float(sum(weight.nbytes for weight in model.parameters()))
    if quantization := task.job.config.model.quantization:
        layers = [m for name, m in model.named_modules() if isinstance(m, nn.Linear) and "lm_head" not in name]
        frozen = [layer.weight for layer in layers if not layer.weight.requires_grad]
        total -= sum(weight.nbytes - weight.numel() * _QUANTIZED_BYTES[quantization] for weight in frozen)
    return total


def _merged_share(task: Task) -> float:
    """The sampler folds an adapter in only on a CPU, in float32."""
    config = task.job.config
    if not config.model.lora or config.hardware.device == "cuda" or task.policy.precision.compute != torch.float32:
        return 0
    return 0.4 if task.policy.architecture.dtype == torch.bfloat16 else 0.8


class _ModelShape:
    def __init__(self, task: Task | Part) -> None:
        model, self._task = task.policy.architecture, task
        self._layers, self._width, self._vocabulary = model.num_hidden_layers, model.hidden_size, model.vocab_size
        self._gated = hasattr(model, "intermediate_size")
        self._inner = (getattr(model, "intermediate_size", None) or 4 * self._width) * getattr(
            model, "num_experts_per_tok", 1
        )
        self._token_bytes = cache_bytes_per_token(model, task.policy.precision.compute)
        self._bytes = task.policy.precision.compute.itemsize
        self._prompt = task.splits.longest_prompt
        self._reply = task.longest_reply

    def cache(self, rows: int, group_size: int, taken: float) -> float:
        """With the logits of the rows in flight. `taken` is the memory that is in use meanwhile."""
        speed, gpu_gb = self._task.sampler.speed, self._task.job.config.hardware.gpu_memory_gb
        token_bytes, vocabulary = self._token_bytes, self._vocabulary
        most = speed.max_rows
        if speed.fast and speed.fills_memory and gpu_gb:
            most = AttentionProbe([], token_bytes).rows_in(
                gpu_gb * 2**30 - taken, self._prompt + self._reply, vocabulary
            )
        rows = min(rows, most)
        return self._tokens(rows, group_size) * token_bytes + rows * vocabulary * BYTES_FOR_A_LOGIT

    def activations(self, training: TrainingSetup) -> float:
        config, speed, batch = self._task.job.config, self._task.sampler.speed, training.batch
        models = 2 if training.critic else 1
        if training.balances_experts:  # that loss is a micro-batch's, so the budget can't split one
            tokens = self._tokens(batch.per_device, batch.group_size)
        elif speed.fast or batch.group_size == 1:
            in_step = self._tokens(batch.per_device * batch.accumulation, batch.group_size)
            tokens = max(min(speed.token_budget // models, in_step), self._prompt + self._reply)
        else:
            tokens = batch.per_device * (self._prompt + self._reply)
        lean = speed.fast and self._gated and not config.hardware.deepspeed.shards("weights")
        layer = (2 if lean else 5) * self._inner + 12 * self._width  # numbers kept for each token
        kept = self._layers * self._width + 2 * layer if config.model.gradient_checkpointing else self._layers * layer
        return models * tokens * kept * self._bytes

    def _tokens(self, rows: int, group_size: int) -> int:
        prompts = -(-rows // group_size) if self._task.sampler.speed.fast else rows
        return prompts * self._prompt + rows * self._reply


def _trained_weight_bytes(config: RunConfig, dtype: torch.dtype) -> int:
    """An adapter is kept in float32, unless DeepSpeed gives it the model's `dtype`."""
    return 4 if config.model.lora and not config.hardware.deepspeed.is_on else dtype.itemsize


def _saved_bytes(config: RunConfig, trained: int, dtype: torch.dtype, weights: float) -> tuple[float, float]:
    """Of a checkpoint and of the final model, with `trained` parameters among `weights` bytes in `dtype`."""
    deepspeed = config.hardware.deepspeed.is_on
    each = _trained_weight_bytes(config, dtype)
    checkpoint: float = trained * (each + _ADAM_BYTES + (4 + each if deepspeed else 0))
    if not config.model.lora and not deepspeed:
        checkpoint = max(checkpoint, weights + trained * _ADAM_BYTES)  # frozen weights are saved too
    return checkpoint, trained * each if config.model.lora and not config.export.merge else weights


def disk_needs(config: RunConfig, model: nn.Module, dtype: torch.dtype, downloads: Downloads) -> Needs:
    """For an algorithm that has no estimate of its memory."""
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    checkpoint, final_model = _saved_bytes(config, trained, dtype, sum(weight.nbytes for weight in model.parameters()))
    return Needs(checkpoint=checkpoint, final_model=final_model, downloads=downloads)


def rough_need(config: RunConfig, parameters: int) -> float:
    """For such an algorithm too: the weights, a reference and what training adds, and as much again for activations."""
    hardware, deepspeed = config.hardware, config.hardware.deepspeed
    is_half = hardware.bf16 and config.model.dtype != "float32" and (config.model.lora or deepspeed.is_on)
    each = _QUANTIZED_BYTES.get(config.model.quantization or "", 2 if is_half else 4)
    parts: dict[Literal["optimizer", "gradients", "weights"], float] = {"weights": each}
    if not config.model.lora:
        parts = {"weights": 2 * each, "gradients": each, "optimizer": _ADAM_BYTES + (8 if deepspeed.is_on else 0)}
    sizes = (size / (hardware.world_size if deepspeed.shards(what) else 1) for what, size in parts.items())
    return 2 * parameters * sum(sizes)
