"""How much memory keys and values take, by a model's config or by a pass through it, and how many rows then fit."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

import psutil
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from exp.rollout.attention import Variant, layout_attention

_MOST_ROWS = 1024
BYTES_FOR_A_LOGIT = 40  # with the copies that filtering and the softmax make
_SHARE_OF_FREE_MEMORY = 0.7
_SHARE_FOR_PREFIXES = 0.2
_MOST_CPU_BYTES = 16 * 2**30  # a container or a SLURM job may have little of a large host's


def cache_bytes_per_token(model: PreTrainedConfig, dtype: torch.dtype, gpus: int = 1) -> int:
    """On each of the `gpus` that share out the heads, if every layer attends to the token."""
    return 2 * dtype.itemsize * sum(math.ceil(keys / gpus) * width for _, keys, width in heads_by_layer(model))


def heads_by_layer(model: PreTrainedConfig) -> Iterator[tuple[int, int, int]]:
    """The number of query heads, that of key heads, and a head's width. In Gemma 4 they differ between layers."""
    for layer in model.per_layer_config if model.is_heterogeneous else [model] * getattr(model, "num_hidden_layers", 1):
        queries = getattr(layer, "num_attention_heads", 1)
        width = getattr(layer, "head_dim", None) or getattr(layer, "hidden_size", 0) // queries
        yield queries, getattr(layer, "num_key_value_heads", None) or queries, width


@dataclass
class AttentionProbe:
    """A layout that attends to nothing, and notes what each layer asks of it in a pass over one token."""

    windows: list[int | None] = field(default_factory=list)  # of each layer
    token_bytes: int = 0  # in the cache, for all layers

    @classmethod
    @torch.no_grad()
    def of(cls, model: PreTrainedModel) -> "AttentionProbe":
        probe, zero = cls(), torch.zeros(1, 1, dtype=torch.long, device=model.device)
        with layout_attention(model):
            model.forward(input_ids=zero, position_ids=zero, layout=probe, use_cache=False)
        return probe

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None, variant: Variant
    ) -> Tensor:
        self.windows.append(variant.window)
        self.token_bytes += (key.numel() + value.numel()) * value.element_size()
        return value.new_zeros(*query.shape[:2], value.shape[-1])

    def rows_in(self, free_bytes: float, tokens: int, vocabulary: int) -> int:
        """A power of two, so that a resumed run, with a little more or less memory free, samples the same batches."""
        rows = int(_SHARE_OF_FREE_MEMORY * free_bytes / (tokens * self.token_bytes + vocabulary * BYTES_FOR_A_LOGIT))
        return min(_MOST_ROWS, _power_of_two(rows))

    def prefix_tokens_in(self, free_bytes: float) -> int:
        return _power_of_two(int(_SHARE_FOR_PREFIXES * free_bytes / self.token_bytes))


def _power_of_two(most: int) -> int:
    return 1 << (max(most, 1).bit_length() - 1)


def free_memory(device: torch.device) -> int:
    """On a CPU, this rank's share of all the memory, since what is free there changes from minute to minute."""
    if device.type == "cpu":
        return min(_MOST_CPU_BYTES, int(psutil.virtual_memory().total) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + reusable)
