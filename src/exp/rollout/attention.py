"""Let a transformers model attend by our layouts, which say who sees whom among tokens laid end to end."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from exp.private import own_attention_kernel, set_attention_kernel

_NAME = "exp_layout"
# Arguments with which a model asks for more than softmax(QK)V.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "alibi")


class Layout(Protocol):
    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        """Takes [tokens, heads, dim] each, with fewer heads for keys and values if they are shared; returns as many."""


@contextmanager
def layout_attention(model: PreTrainedModel) -> Iterator[None]:
    """Inside, the model takes one row of tokens and a `layout=` in place of a mask.

    With gradient checkpointing the backward pass attends again, so it must happen inside too.
    """
    original = own_attention_kernel(model.config)
    set_attention_kernel(model.config, _NAME)
    try:
        yield
    finally:
        set_attention_kernel(model.config, original)


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    layout: Layout | None = None,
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
    return layout.attend(layer, query, key, value, scaling)[None], None


AttentionInterface.register(_NAME, _attend)
