"""A model's linear layers as sampling wants them: few products, on weights that lie as the kernel reads them.

A decoding step is short, so each operation's fixed cost counts. Layers that read the same input, such as q, k and v,
become one product over a copy of their weights. An adapter's second half is further columns of that copy, which
read the output of its first. So the sum is rounded once: added to 16-bit weights or outputs, a small adapter is lost.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from exp.private import packed_linear
from exp.rollout.fast_layers import Forwards, LoraLinear, lora_forward, lora_linears, plain_linears

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # by transformers' usual names
_LARGEST_CPU_COPY = {2: 4 * 2**30, 4: 2**30}  # bytes, by the size of a number
_SHARE_OF_GPU_MEMORY = 0.1


def fused_linears(model: nn.Module, dtype: torch.dtype) -> Forwards:
    """Valid while the weights stay as they are. `dtype` is the one to compute in."""
    adapted = lora_linears(model)
    layers = {**plain_linears(model, besides=adapted), **adapted}
    if not _is_small(list(layers.values()), dtype):
        return {layer: partial(lora_forward, _cast(parts, dtype)) for layer, parts in adapted.items()}
    forwards: Forwards = {}
    for siblings in _by_input(model, layers):
        product = _Product([layers[layer] for layer in siblings], dtype)
        for place, layer in enumerate(siblings):
            forwards[layer] = partial(product.output, place) if len(siblings) > 1 else product.whole
    return forwards


def _is_small(layers: list[LoraLinear], dtype: torch.dtype) -> bool:
    """Enough for a copy. The rule never asks what is free, or a resumed run might round differently."""
    size = sum(parts.weight.numel() for parts in layers) * dtype.itemsize
    if layers and layers[0].weight.is_cuda:
        return bool(size <= _SHARE_OF_GPU_MEMORY * torch.cuda.get_device_properties().total_memory)
    return size <= _LARGEST_CPU_COPY.get(dtype.itemsize, 0)


def _cast(parts: LoraLinear, dtype: torch.dtype) -> LoraLinear:
    return replace(parts, down=parts.down.to(dtype), up=(parts.up * parts.scale).to(dtype), scale=1)


def _by_input(model: nn.Module, layers: dict[nn.Module, LoraLinear]) -> Iterator[list[nn.Module]]:
    left = dict(layers)
    for parent in model.modules():
        for names in _SAME_INPUT:
            siblings = [layer for name, layer in parent.named_children() if name in names and layer in left]
            if len({left.pop(layer).weight.shape[1] for layer in siblings}) == 1:
                yield siblings
            else:
                yield from ([layer] for layer in siblings)
    yield from ([layer] for layer in left)


class _Product:
    """The first of its layers to be called computes the outputs of all."""

    def __init__(self, layers: list[LoraLinear], dtype: torch.dtype) -> None:
        layers = [_cast(parts, dtype) for parts in layers]
        self._dtype, self._widths = dtype, [len(parts.weight) for parts in layers]
        down, up = torch.cat([parts.down for parts in layers]), torch.block_diag(*(parts.up for parts in layers))
        weight = _side_by_side([parts.weight for parts in layers], up) if len(down) or layers[1:] else layers[0].weight
        self._down = _linear_of(down, None) if len(down) else None
        self._linear = _linear_of(weight.to(dtype).contiguous(), _joined_bias(layers, dtype))
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}  # for that input, until each is taken

    def output(self, place: int, x: Tensor) -> Tensor:
        if x is not self._input or place not in self._outputs:
            self._outputs = dict(enumerate(self.whole(x).split_with_sizes(self._widths, -1)))
        output = self._outputs.pop(place)
        self._input = x if self._outputs else None
        return output

    def whole(self, x: Tensor) -> Tensor:
        x = x if x.dtype == self._dtype else x.to(self._dtype)
        return self._linear(torch.cat((x, self._down(x)), -1) if self._down else x)


def _side_by_side(weights: list[Tensor], up: Tensor) -> Tensor:
    """The weights one below another, with `up` on their right."""
    inputs = weights[0].shape[1]
    joined = up.new_empty(len(up), inputs + up.shape[1])
    for rows, weight in zip(joined.split([len(weight) for weight in weights]), weights, strict=True):
        rows[:, :inputs] = weight
    joined[:, inputs:] = up
    return joined


def _joined_bias(layers: list[LoraLinear], dtype: torch.dtype) -> Tensor | None:
    if all(parts.bias is None for parts in layers):
        return None
    biases = [parts.weight.new_zeros(len(parts.weight)) if parts.bias is None else parts.bias for parts in layers]
    return torch.cat(biases).to(dtype)


def _linear_of(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    can_pack = weight.is_cpu and packs_weights(weight.dtype)
    return packed_linear(weight, bias) if can_pack else partial(linear, weight=weight, bias=bias)


def packs_weights(dtype: torch.dtype) -> bool:
    """oneDNN needs AVX2 for float32, and AVX-512 for bfloat16."""
    kinds = {torch.float32: ("AVX2", "AVX512"), torch.bfloat16: ("AVX512",)}.get(dtype, ())
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in kinds
