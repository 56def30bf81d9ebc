"""How weights are sharded. Only this module works with DeepSpeed; `config/deepspeed.py` has its settings.

Under ZeRO-3 a rank holds a flat shard of each weight, and the weight itself is empty until it is gathered. DeepSpeed
gathers a decoder layer's weights while it is called. Gathering is a collective, so all ranks must make the same calls.
On whole weights every function here does the plain thing, so callers need not ask first.

DeepSpeed is imported only where it is used, since importing it probes for compilers.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, PartialState
from torch import Tensor, nn
from transformers.integrations.deepspeed import deepspeed_config, is_deepspeed_zero3_enabled
from transformers.modeling_layers import GradientCheckpointingLayer

from exp.private import without_deepspeed_config

# What is sharded


def shards_weights(accelerator: Accelerator) -> bool:
    """Whether the run uses ZeRO-3, so that every pass through its models needs all ranks."""
    return getattr(accelerator.state.deepspeed_plugin, "zero_stage", 0) == 3


def has_sharded_checkpoints(accelerator: Accelerator) -> bool:
    """DeepSpeed saves all the models that it wraps in files of its own, and can't load them without the optimizer."""
    return _uses_deepspeed(accelerator)


def is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "ds_id")


def has_sharded_weights(model: nn.Module) -> bool:
    return any(map(is_sharded, model.parameters()))


def whole_shape(weight: Tensor) -> torch.Size:
    return getattr(weight, "ds_shape", weight.shape)


def local_shard(weight: Tensor) -> Tensor:
    """The memory in which this rank keeps its part of the weight. Writing to it changes the weight."""
    return getattr(weight, "ds_tensor", weight).data


def local_values(weight: Tensor) -> Tensor:
    """`local_shard` without the padding that makes all ranks' shards equally long, which may hold anything."""
    part = local_shard(weight)
    if not is_sharded(weight):
        return part
    return part[: max(0, whole_shape(weight).numel() - PartialState().process_index * part.numel())]


# Loading


def start_deepspeed(on_cpu: bool, timeout: timedelta) -> None:
    """Join the process group through DeepSpeed, before accelerate does so with other settings."""
    import deepspeed

    if on_cpu:
        # Its shared-memory collectives take minutes to compile, and a killed build leaves a lock that hangs others.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # Without this, ZeRO-3 runs numactl for every bucket of gradients, to count the devices.
        os.environ.setdefault("LOCAL_SIZE", os.environ.get("LOCAL_WORLD_SIZE", "1"))
    else:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    deepspeed.init_distributed("gloo" if on_cpu else "nccl", auto_mpi_discovery=False, timeout=timeout)


def loads_in_shards() -> bool:
    return bool(is_deepspeed_zero3_enabled())


def unsharded() -> AbstractContextManager[None]:
    """Models that are loaded inside stay whole.

    Once ZeRO-3's training arguments exist, `from_pretrained` shards every model, even one that is never gathered.
    """
    return without_deepspeed_config()


def shard(model: nn.Module) -> None:
    """Shard a model that was loaded whole, a weight at a time. The engine would first move it all to the device."""
    if not is_deepspeed_zero3_enabled():
        return
    import deepspeed

    device = deepspeed.zero.Init(module=model, config_dict_or_path=deepspeed_config()).local_device
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)


def prepare_frozen(model: nn.Module, accelerator: Accelerator, autocast: bool = True) -> nn.Module:
    """Put a model that is only read, such as a reference or a teacher, on the device, sharded as the policy is."""
    if _uses_deepspeed(accelerator):
        from trl.models import prepare_deepspeed

        gather_by_layer(wrapped := prepare_deepspeed(model, accelerator))
        return wrapped
    return accelerator.prepare_model(model, evaluation_mode=True) if autocast else model.to(accelerator.device)


# Gathering


def gathered(weights: Sequence[Tensor], modifier_rank: int | None = None) -> AbstractContextManager[None]:
    """Inside, the weights are whole on every rank. Only the changes that `modifier_rank` makes to them are kept."""
    if not (weights and is_sharded(weights[0])):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(list(dict.fromkeys(weights)), modifier_rank)


def gather_by_layer(wrapped: Any) -> None:
    """Have DeepSpeed's engine gather a decoder layer at once. Hooks on each of its parts would keep a GPU waiting.

    This is not left to the engine's `leaf_module` setting, which also reduces a layer's gradients when its input's
    gradient is known. That is too early if the input needs none, as in the first layer with LoRA.
    """
    if not _partitioner(wrapped):
        return
    from deepspeed.utils import set_z3_leaf_modules
    from trl.models.utils import add_hooks, remove_hooks

    remove_hooks(wrapped)
    set_z3_leaf_modules(wrapped.module, [GradientCheckpointingLayer], raise_if_not_found=False)
    add_hooks(wrapped)


@contextmanager
def gathered_model(model: nn.Module, wrapped: nn.Module) -> Iterator[None]:
    """Inside, `model` is whole, and each rank may call it as often as it likes. `wrapped` is DeepSpeed's engine."""
    release_if_in_use(model, wrapped)
    with gathered(list(model.parameters())), _unhooked(wrapped):
        yield


def release_if_in_use(model: nn.Module, wrapped: nn.Module) -> None:
    """Before `gathered`, wherever a pass may have come since the last optimizer step."""
    if any(map(_is_in_use, model.parameters())):
        release_gathered(wrapped)


def _is_in_use(weight: Any) -> bool:
    """As after a pass with no backward. `gathered` skips a weight that is on its way, and can't free a held one."""
    return is_sharded(weight) and (weight.ds_status.name == "INFLIGHT" or bool(weight.ds_active_sub_modules))


@contextmanager
def _unhooked(wrapped: nn.Module) -> Iterator[None]:
    """The same hooks go back afterwards. With new ones, DeepSpeed would trace the order of the layers again."""
    zero = _partitioner(wrapped)
    handles = [zero.fwd_pre_hook, *zero.forward_hooks, *zero.backward_hooks] if zero else []
    hooks = [handle.hooks_dict_ref().pop(handle.id) for handle in handles]
    try:
        yield
    finally:
        for handle, hook in zip(handles, hooks, strict=True):
            handle.hooks_dict_ref()[handle.id] = hook


def _partitioner(wrapped: Any) -> Any:
    """The part of a ZeRO-3 engine that gathers and releases. A frozen model's engine has it in an optimizer's place."""
    optimizer = getattr(wrapped, "optimizer", None)
    zero = getattr(optimizer, "parameter_offload", optimizer)
    return zero if hasattr(zero, "param_coordinator") else None


def whole_weight(weight: Tensor) -> Tensor:
    """The weight itself, or a copy of all of it if it is sharded."""
    if not is_sharded(weight):
        return weight
    with nullcontext() if weight.numel() else gathered([weight]):  # DeepSpeed keeps small weights gathered
        return weight.data.clone()


def gather_throughout(model: nn.Module, layer: nn.Module) -> None:
    """Keep `layer`'s weights gathered whenever `model` runs, for code that reads them without calling the layer."""
    if not is_deepspeed_zero3_enabled():
        return
    import deepspeed

    for weight in layer.parameters():
        deepspeed.zero.register_external_parameter(model, weight)


def release_gathered(wrapped: Any) -> None:
    """After passes outside the update. DeepSpeed holds on to layers that it expects to see again."""
    if zero := _partitioner(wrapped):
        zero.empty_partition_cache()


def mark_as_whole(layer: nn.Module, method: str) -> None:
    """For a method that computes a weight from sharded ones. Under ZeRO-3, TRL's loss asks for that weight's status."""
    if not is_deepspeed_zero3_enabled():
        return
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    compute = getattr(layer, method)

    def marked(*arguments: Any) -> Tensor:
        weight = compute(*arguments)
        weight.ds_status = ZeroParamStatus.AVAILABLE
        return weight

    setattr(layer, method, marked)


# Training


@contextmanager
def accumulating(accelerator: Accelerator, wrapped: nn.Module, is_last: bool) -> Iterator[dict[str, Any]]:
    """Around one forward and backward pass of a step. The ranks average their gradients in the last.

    Yields the options for `accelerator.backward`. DeepSpeed takes the optimizer's step in that last call, too.
    """
    accelerator.sync_gradients = is_last
    if _uses_deepspeed(accelerator):
        yield {"scale_wrt_gas": False}  # the losses have their weights already
        return
    with nullcontext() if is_last else accelerator.no_sync(wrapped):
        yield {}


def _uses_deepspeed(accelerator: Accelerator) -> bool:
    return bool(accelerator.distributed_type == DistributedType.DEEPSPEED)
