"""Other `forward`s for a model's layers, which compute the same in less time or memory."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import psutil
import torch
from peft.tuners import lora
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from exp.models.sharding import has_sharded_weights

_GATED_MLPS = ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP", "GemmaMLP", "Gemma3MLP", "SmolLM3MLP", "Olmo2MLP")
_PLAIN_NORMS = tuple(f"{family}RMSNorm" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "SmolLM3"))

Forwards = dict[nn.Module, Callable[..., Tensor]]


@dataclass(frozen=True)
class LoraLinear:
    """Computes x (weight + scale * up @ down)^T + bias."""

    weight: Tensor  # [out, in]
    bias: Tensor | None
    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scale: float


def lora_linears(model: nn.Module) -> dict[nn.Module, LoraLinear]:
    """Leaves out quantized bases, variants such as DoRA, and adapters that are off."""
    return {layer: _parts(layer) for layer in model.modules() if _is_plain_lora(layer)}


def plain_linears(model: nn.Module, besides: Iterable[nn.Module]) -> dict[nn.Module, LoraLinear]:
    """As adapters of rank 0. Leaves out the parts of `besides`, and layers that have a `forward` of their own."""
    parts, found = {part for layer in besides for part in layer.modules()}, {}
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D) and layer not in parts and "forward" not in vars(layer):
            weight, bias = cast(nn.Linear, layer).weight, cast(nn.Linear, layer).bias
            oriented = weight.T if type(layer) is Conv1D else weight
            found[layer] = LoraLinear(oriented, bias, oriented[:0], oriented[:, :0], 1)
    return found


def _is_plain_lora(layer: Any) -> bool:
    if type(layer) is not lora.Linear or type(layer.base_layer) not in (nn.Linear, Conv1D):
        return False
    special = layer.disable_adapters or layer.merged or layer.lora_variant or any(layer.lora_bias.values())
    return not special and len(layer.lora_A) == 1


def _parts(layer: Any) -> LoraLinear:
    (name,) = layer.lora_A
    weight = layer.weight.T if layer.fan_in_fan_out else layer.weight
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    return LoraLinear(weight, layer.base_layer.bias, down, up, layer.scaling[name])


@contextmanager
def replaced_forwards(forwards: Forwards) -> Iterator[None]:
    originals = {layer: vars(layer).get("forward") for layer in forwards}
    try:
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
        yield
    finally:
        for layer, original in originals.items():
            vars(layer).pop("forward", None)
            if original:
                vars(layer)["forward"] = original


def lean_layers(model: nn.Module) -> AbstractContextManager[None]:
    # ZeRO-3 gathers a weight when its own module is called, so there every call must stay as it is.
    if has_sharded_weights(model):
        return replaced_forwards({})
    adapters = {layer: partial(lora_forward, parts) for layer, parts in lora_linears(model).items()}
    mlps = {layer: partial(_gated_mlp, layer) for layer in model.modules() if type(layer).__name__ in _GATED_MLPS}
    return replaced_forwards({**adapters, **mlps, **fused_norms(model)})


def lora_forward(parts: LoraLinear, x: Tensor) -> Tensor:
    """peft makes four tensors of the output's size; this makes one."""
    dtype = parts.weight.dtype
    rows = x.flatten(0, -2).to(dtype)
    low_rank = linear(rows, parts.down.to(dtype))
    output = linear(low_rank if parts.scale == 1 else low_rank * parts.scale, parts.up.to(dtype), parts.bias)
    return output.addmm_(rows, parts.weight.T).unflatten(0, x.shape[:-1])


def fused_norms(model: nn.Module) -> Forwards:
    """transformers writes a norm as eight operations, and torch has it as one."""
    norms = [
        layer for layer in model.modules() if type(layer).__name__ in _PLAIN_NORMS and "forward" not in vars(layer)
    ]
    return {layer: partial(_rms_norm, layer.weight, layer.variance_epsilon) for layer in norms}


def _rms_norm(weight: Any, epsilon: Any, x: Tensor) -> Tensor:
    weight = weight if weight.dtype == x.dtype else weight.to(x.dtype)
    if x.is_cpu:  # only LayerNorm has a kernel there. Beside its negative, x has a mean of 0, and the two norms agree.
        width = x.shape[-1]
        return torch.layer_norm(torch.cat((x, -x), -1), (2 * width,), eps=epsilon)[..., :width] * weight
    with torch.autocast("cuda", enabled=False):  # which would return float32, and double what the update keeps
        return torch.rms_norm(x, weight.shape, weight, epsilon)


def _gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    """Keeps two of the four widest activations. Recomputing the others stops short of the large matmul."""

    def finish(gate: Tensor, up: Tensor) -> Tensor:
        return mlp.down_proj(mlp.act_fn(gate) * up)

    return checkpoint(finish, mlp.gate_proj(x), mlp.up_proj(x), use_reentrant=False, preserve_rng_state=False)


@contextmanager
def folded_experts(model: nn.Module) -> Iterator[None]:
    """For sampling, since peft would add the adapter to the experts for every token. They are restored from a copy."""
    layers = [layer for layer in model.modules() if isinstance(layer, ParamWrapper) and layer.num_experts > 1]
    layers = [layer for layer in layers if not (layer.disable_adapters or layer.merged)]
    layers = layers if _has_room_for([layer.get_param() for layer in layers]) else []
    originals = [(layer.get_param(), layer.get_param().to("cpu", copy=True)) for layer in layers]
    try:
        for layer in layers:
            left, right, scale = layer.get_delta_factors(*layer.active_adapters)
            layer.get_param().baddbmm_(left, right, alpha=scale)
        with replaced_forwards({layer: layer.base_layer for layer in layers}):
            yield
    finally:
        for weight, original in originals:
            weight.copy_(original)


def _has_room_for(weights: list[Tensor]) -> bool:
    """For a copy on every rank of this node. That leaves as much again for the cache and the activations."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if 2 * ranks * sum(weight.nbytes for weight in weights) <= psutil.virtual_memory().available:
        return True
    logging.getLogger(__name__).info("No room for a copy of the weights: sampling through the adapter.")
    return False
