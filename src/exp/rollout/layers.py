"""Finding a model's plain LoRA layers, and giving layers another `forward` for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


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
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Tensor]]) -> Iterator[None]:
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
