"""Let a transformers model attend by our layouts, which say who sees whom among tokens laid end to end."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from exp.private import own_attention_kernel, set_attention_kernel

_NAME = "exp_layout"
_UNSUPPORTED = ("position_bias", "alibi")
_LARGEST_ROUNDED_SCORE = 64  # from here, bfloat16 has steps of a half


@dataclass(frozen=True)
class Variant:
    """What a layer asks for beyond causal softmax(QK)V."""

    window: int | None = None  # how many tokens a query sees, its own included
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)
    sinks: Tensor | None = None  # [heads]: a further score in the softmax, whose value is zero

    @property
    def changes_scores(self) -> bool:
        return self.softcap is not None or self.sinks is not None


class AttentionLayout(Protocol):
    """Computes attention for one pass: over a pack in the update, or over the cache in sampling."""

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None, variant: Variant
    ) -> Tensor:
        """Takes [tokens, heads, dim] each, with fewer heads for keys and values if they are shared; returns as many."""


@contextmanager
def layout_attention(model: PreTrainedModel) -> Iterator[None]:
    """Inside, the model takes one row of tokens and a `layout=` in place of a mask.

    With gradient checkpointing the backward pass attends again, so it must happen inside too.
    """
    original = own_attention_kernel(model.config)
    set_attention_kernel(model.config, _NAME)
    try:
        with without_cudnn():
            yield
    finally:
        set_attention_kernel(model.config, original)


def without_cudnn() -> AbstractContextManager[None]:
    """torch prefers its attention on recent GPUs, and it plans anew for every shape."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def is_fused(value: Tensor, variant: Variant) -> bool:
    """Whether torch's kernel is used. On a CPU in bfloat16 it takes two to three times as long as plain products."""
    return not variant.changes_scores and not (value.is_cpu and value.dtype == torch.bfloat16)


def attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scaling: float | None, variant: Variant
) -> Tensor:
    """On [batch, heads, tokens, dim]. The bias holds the window already. Only a fused kernel does without: causally."""
    if is_fused(value, variant):
        return fused_attention(query, key, value, bias, scaling, variant)
    assert bias is not None
    return plain_attention(query, key, value, bias, scaling, variant)


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scaling: float | None, _: Variant
) -> Tensor:
    sharers = query.shape[1] // key.shape[1]
    if sharers > 1 and query.is_cuda:  # there, the only kernel that takes any mask and dtype takes no shared heads
        key, value, sharers = key.repeat_interleave(sharers, 1), value.repeat_interleave(sharers, 1), 1
    options: dict[str, Any] = {"is_causal": bias is None, "scale": scaling, "enable_gqa": sharers > 1}
    return scaled_dot_product_attention(query, key, value, bias, **options)


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scaling: float | None, variant: Variant
) -> Tensor:
    """Heads that share their keys go into one product."""
    (batch, heads, tokens, dim), (_, key_heads, keys, _) = query.shape, key.shape
    scores = ((query * (scaling or dim**-0.5)).reshape(batch, key_heads, -1, dim) @ key.mT).view(batch, heads, -1, keys)
    if not variant.changes_scores and are_too_coarse(scores):  # torch's kernel keeps them in float32
        return fused_attention(query, key, value, bias, scaling, variant)
    if variant.softcap is not None:
        scores = variant.softcap * torch.tanh(scores.float() / variant.softcap)
    scores = scores + bias
    if variant.sinks is None:
        weights = scores.softmax(-1)
    else:  # a head's may differ from query to query
        sinks = variant.sinks.view(1, heads, -1, 1).expand(batch, heads, tokens, 1)
        weights = torch.cat([scores.float(), sinks.float()], -1).softmax(-1)[..., :keys]
    return (weights.to(value.dtype).reshape(batch, key_heads, -1, keys) @ value).view(batch, heads, tokens, -1)


def are_too_coarse(scores: Tensor) -> bool:
    """Large biases on queries and keys give scores in the hundreds, of which only the small differences matter."""
    if scores.dtype != torch.bfloat16:
        return False
    lowest, highest = scores.detach().aminmax()
    return max(-lowest.item(), highest.item()) > _LARGEST_ROUNDED_SCORE


def bias_from(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def on_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """`torch.tensor(values, device=...)` would wait until the device has finished all its work."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    layout: AttentionLayout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if layout is None:
        raise NotImplementedError("the model doesn't pass its keyword arguments on to attention")
    if attention_mask is not None:
        raise NotImplementedError("the model makes its own attention mask")
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise NotImplementedError(f"the model's attention uses {name}")
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    variant = Variant(options.get("sliding_window") or None, options.get("softcap"), options.get("s_aux"))
    return layout.attend(layer, query, key, value, scaling, variant)[None], None


AttentionInterface.register(_NAME, _attend)
