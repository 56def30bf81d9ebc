"""The policy's weights as vLLM takes them: one at a time, under the checkpoint's names, with the adapter added."""

import re
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from exp.models.rounding import stochastically_rounded
from exp.models.sharding import gathered, whole_shape
from exp.progress import made_progress
from exp.rollout.scorer import language_model

_ADAPTERS_OWN = re.compile(r"\.(lora_(embedding_)?[AB]|trainable_tokens_delta)\.")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)(?=\.)")
_PIECE = 2**24  # numbers that are rounded at once, which bounds the temporaries


class PolicyWeights:
    """The policy is only read. Under ZeRO-3 each weight is gathered alone, so every rank must iterate."""

    def __init__(self, policy: nn.Module, dtype: torch.dtype) -> None:
        self._model, self.dtype = language_model(policy), dtype

    @property
    def shapes(self) -> dict[str, list[int]]:
        """In the order of iteration."""
        empty = ((name, torch.empty(_shape(weight), device="meta")) for name, weight in self._named())
        return {name: list(part.shape) for named in empty for name, part in self._as_saved(*named)}

    def buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Those in the checkpoint, such as a router's bias. They never change, but a sleeping vLLM forgets them."""
        saved = self._model.state_dict().keys()
        for name, buffer in self._model.named_buffers():
            if name in saved:
                yield from self._as_saved(_WRAPPERS.sub("", name), buffer)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        adapters = _adapters_by_weight(self._model)
        for name, weight in self._named():
            layer = adapters.get(weight)
            with torch.no_grad(), gathered([weight, *(layer.parameters() if layer else ())]):
                value = self._value(name, weight, layer)
            made_progress()
            yield from self._as_saved(name, value)

    def _as_saved(self, name: str, value: Tensor) -> list[tuple[str, Tensor]]:
        """transformers renames some weights as it loads them, and stacks the experts. vLLM expects the files' form."""
        return list(revert_weight_conversion(self._model, {name: value}).items())

    def _named(self) -> Iterator[tuple[str, nn.Parameter]]:
        named = self._model.named_parameters()
        return ((_WRAPPERS.sub("", name), weight) for name, weight in named if not _ADAPTERS_OWN.search(name))

    def _value(self, name: str, weight: nn.Parameter, layer: Any) -> Tensor:
        value = dequantize_bnb_weight(weight) if hasattr(weight, "quant_state") else weight.data
        if layer is None:
            return value.to(self.dtype)
        if isinstance(layer, TrainableTokensLayer):
            return layer.get_merged_weights(layer.active_adapters).to(self.dtype)
        update = layer.get_delta_weight(*layer.active_adapters)
        return rounded_sum(value.to(update.device), update, self.dtype, zlib.crc32(name.encode()))


def rounded_sum(weight: Tensor, update: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """`weight + update` in `dtype`, rounded up or down at random so that it is right on average.

    A young adapter's update is far below the gap between two 16-bit numbers, so the nearest is the weight without it.
    """
    generator = torch.Generator(weight.device).manual_seed(seed)
    pieces = zip(weight.flatten().split(_PIECE), update.flatten().split(_PIECE), strict=True)
    sums = (old.float() + new for old, new in pieces)
    return torch.cat([stochastically_rounded(exact, dtype, generator) for exact in sums]).view(weight.shape)


def _adapters_by_weight(model: nn.Module) -> dict[Tensor, Any]:
    adapters = {}
    for layer in model.modules():
        if isinstance(layer, ParamWrapper):  # the experts'
            adapters[layer.get_param()] = layer
        elif isinstance(layer, LoraLayer | TrainableTokensLayer):
            adapters[layer.get_base_layer().weight] = layer
    return adapters


def _shape(weight: Any) -> torch.Size:
    """Sharded and 4-bit weights keep their true one aside."""
    return weight.quant_state.shape if hasattr(weight, "quant_state") else whole_shape(weight)
