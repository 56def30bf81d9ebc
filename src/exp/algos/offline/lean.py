"""What the on-policy update does to save time and memory, around a pass that one of TRL's trainers makes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from exp.patching import replaced
from exp.rollout.fast_layers import lean_layers
from exp.rollout.packing import UNSCORED


class LeanLayers(ExitStack):
    """`lean_layers` for a step in which the adapter may be off for a while, as it is for DPO's reference."""

    def __init__(self, model: PreTrainedModel, reference: nn.Module | None, is_wanted: bool) -> None:
        super().__init__()
        drops = (layer.p for name, layer in model.named_modules() if "lora_" in name and isinstance(layer, nn.Dropout))
        self._reference = reference  # which must round as the policy does, or DPO would not start level
        self._model, self._is_on = model, is_wanted and not any(drops)  # those layers know no dropout

    @contextmanager
    def forward_passes(self) -> Iterator[None]:
        """Each gets layers for the adapter as it is then, and so does the backward pass that follows."""
        with self._model.base_model.register_forward_pre_hook(self._renew):
            yield
        self._renew()

    def _renew(self, *_: Any) -> None:
        self.close()
        for model in filter(None, (self._model, self._reference)) if self._is_on else ():
            self.enter_context(lean_layers(model))


@contextmanager
def scoring_only_labels(model: PreTrainedModel) -> Iterator[None]:
    """On a CPU, TRL's fused head also works through the vocabulary for prompts and padding, and discards that."""
    forward = model.forward

    def compact(*arguments: Any, labels: Tensor | None = None, **inputs: Any) -> Any:
        if labels is None or not inputs.get("fused_lm_head") or "shift_labels" in inputs:
            return forward(*arguments, labels=labels, **inputs)
        scored = labels[:, 1:] != UNSCORED
        if not scored.any():
            return forward(*arguments, labels=labels, **inputs)

        def keep_scored(_: nn.Module, __: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state[:, :-1][scored][None]

        with model.base_model.register_forward_hook(keep_scored):
            output = forward(*arguments, shift_labels=labels[:, 1:][scored][None], **inputs)
        for name, values in list(output.items()):
            if values.ndim == 2:  # one for each token, as opposed to the losses
                output[name] = torch.zeros_like(scored, dtype=values.dtype).masked_scatter(scored, values)
        return output

    with replaced(model, "forward", compact):
        yield
