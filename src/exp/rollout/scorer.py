"""The one scorer: the log-probability and entropy of every completion token."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from exp.rollout.attention import layout_attention
from exp.rollout.lean import lean_layers
from exp.rollout.packing import Pack, Scorable


@dataclass(frozen=True)
class TokenScores:
    log_probs: Tensor  # [completion tokens]
    entropy: Tensor | None

    def detached(self) -> "TokenScores":
        return TokenScores(self.log_probs.detach(), None if self.entropy is None else self.entropy.detach())


def language_model(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside DDP, DeepSpeed, torch.compile and peft."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


@contextmanager
def packed(model: nn.Module) -> Iterator[None]:
    """Make `model` ready for `score_packed`, and for the backward pass that follows it."""

    def keep_branches(_: nn.Module, __: Any, inputs: dict[str, Any], output: Any) -> Any:
        output.last_hidden_state = output.last_hidden_state[:, inputs["layout"].prefix_tokens :]
        return output

    inner = language_model(model)
    hook = inner.base_model.register_forward_hook(keep_branches, with_kwargs=True)
    with hook, layout_attention(inner), lean_layers(inner):
        yield


def score_packed(
    model: Callable[..., Any],
    rows: Sequence[Scorable],
    device: torch.device,
    candidates: Sequence[Tensor] | None = None,
) -> list[TokenScores]:
    """Score `rows` in one forward pass.

    `model` has TRL's fused head, which works through the vocabulary in chunks, and is called with all its
    wrappers on, since they reduce the gradients. `candidates` ([tokens, k] for each row) limits the softmax.
    """
    pack = Pack(rows, device)
    support = {"support_ids": torch.cat([candidates[row] for row in pack.order])[None]} if candidates else {}
    output = model(
        input_ids=pack.input_ids,
        position_ids=pack.position_ids,
        layout=pack.layout,
        shift_labels=pack.labels,
        fused_lm_head=True,
        **support,
    )
    lengths = [len(rows[row].completion_ids) for row in pack.order]
    entropies = [None] * len(rows) if output.entropy is None else output.entropy[0].split(lengths)
    scores = dict(zip(pack.order, map(TokenScores, output.log_probs[0].split(lengths), entropies), strict=True))
    return [scores[row] for row in range(len(rows))]
