"""For trainers that were written against the first release, and still let TRL score left-padded batches."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import selective_log_softmax_and_entropy


def without_left_padding(model: Callable[..., Any], plain_head_temperature: float | None) -> Callable[..., Any]:
    """`model` as TRL calls it, but with each row's left padding moved to its right.

    TRL passes no positions, so left padding shifts those of a model that learned them, such as GPT-2. No
    causal model can see padding on the right. With a temperature, scores come from the model's own logits.
    """

    def call(input_ids: Tensor, attention_mask: Tensor, labels: Tensor, **options: Any) -> Any:
        pads = attention_mask.argmax(1, keepdim=True)
        if "support_ids" in options:
            options["support_ids"] = _rolled(options["support_ids"], pads)
        inputs = {"input_ids": _rolled(input_ids, pads), "attention_mask": _rolled(attention_mask, pads)}
        if plain_head_temperature is None:
            output = model(**inputs, labels=_rolled(labels, pads), **options)
        else:
            output = _from_logits(
                model(**inputs, use_cache=False).logits, _rolled(labels, pads), plain_head_temperature
            )
        entropy = None if output.entropy is None else _rolled(output.entropy, -pads)
        return SimpleNamespace(log_probs=_rolled(output.log_probs, -pads), entropy=entropy, aux_loss=output.aux_loss)

    return call


def _from_logits(logits: Tensor, labels: Tensor, temperature: float) -> SimpleNamespace:
    scored = labels[:, 1:] >= 0
    log_probs, entropy = selective_log_softmax_and_entropy(logits[:, :-1] / temperature, labels[:, 1:].clamp(min=0))
    return SimpleNamespace(log_probs=log_probs * scored, entropy=entropy * scored, aux_loss=logits.new_zeros(()))


def _rolled(values: Tensor, shifts: Tensor) -> Tensor:
    """Each row moved left by its own shift, wrapping around."""
    columns = (torch.arange(values.shape[1], device=values.device) + shifts) % values.shape[1]
    return values[torch.arange(len(values), device=values.device)[:, None], columns]
