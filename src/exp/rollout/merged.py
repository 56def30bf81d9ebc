"""Linear layers made cheap for sampling, without touching the weights that are being trained.

LoRA is folded into copies. Merging in place and unmerging afterwards would round the base weights each time.
"""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_FEW_ROWS = 64


@contextmanager
def merged_linears(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    layers: list[Any] = [
        layer for layer in model.modules() if "forward" not in vars(layer)
    ]  # else someone has patched it
    adapted = [layer for layer in layers if _is_plain_lora(layer)]
    plain = [layer for layer in layers if type(layer) is nn.Linear and layer.weight.dtype == dtype]
    if adapted and not _fits(sum(layer.weight.numel() for layer in adapted) * dtype.itemsize, adapted[0].weight.device):
        logging.getLogger(__name__).warning("No room for a merged copy of the weights: sampling through the adapter.")
        adapted = []
    try:
        for layer in plain:
            vars(layer)["forward"] = functools.partial(_linear, layer.weight, layer.bias)
        for layer in adapted:
            vars(layer)["forward"] = functools.partial(_linear, _merged_weight(layer, dtype), layer.base_layer.bias)
        yield
    finally:
        for layer in plain + adapted:
            vars(layer).pop("forward", None)


def _is_plain_lora(layer: Any) -> bool:
    """Quantized bases and variants such as DoRA are not a sum of two matrices."""
    if type(layer) is not lora.Linear or type(layer.base_layer) not in (nn.Linear, Conv1D):
        return False
    return not (layer.disable_adapters or layer.merged or layer.lora_variant or any(layer.lora_bias.values()))


def _merged_weight(layer: lora.Linear, dtype: torch.dtype) -> Tensor:
    """[out, in]"""
    weight = layer.weight.T if layer.fan_in_fan_out else layer.weight
    with torch.autocast(weight.device.type, enabled=False):
        for name in layer.lora_A.keys() & layer.active_adapters:
            down, up = layer.lora_A[name].weight.float(), layer.lora_B[name].weight.float()
            weight = torch.addmm(weight.float(), up, down, alpha=layer.scaling[name])
    return weight.to(dtype).contiguous()


def _fits(size: int, device: torch.device) -> bool:
    """Leaves as much again for the cache and the activations."""
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return 2 * size < torch.cuda.mem_get_info(device)[0] + reusable
    return 2 * size < psutil.virtual_memory().available


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if x.is_cuda or not 1 < x.numel() // x.shape[-1] <= _FEW_ROWS:
        return nn.functional.linear(x, weight, bias)
    # For a few rows, a CPU's BLAS is up to three times faster with the large matrix on the left.
    output = torch.mm(weight, x.reshape(-1, x.shape[-1]).T).T.contiguous()
    return (output if bias is None else output.add_(bias)).view(*x.shape[:-1], -1)
