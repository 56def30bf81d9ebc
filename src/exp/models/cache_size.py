"""How much memory a model's keys and values take while it samples, by its config."""

import math

import torch
from transformers import PreTrainedConfig


def cache_bytes_per_token(model: PreTrainedConfig, dtype: torch.dtype, gpus: int = 1) -> int:
    """On each of the `gpus` that share out the heads, if every layer attends to the token."""
    width = getattr(model, "head_dim", None) or model.hidden_size // model.num_attention_heads
    heads = math.ceil((getattr(model, "num_key_value_heads", None) or model.num_attention_heads) / gpus)
    return int(2 * model.num_hidden_layers * heads * width * dtype.itemsize)
