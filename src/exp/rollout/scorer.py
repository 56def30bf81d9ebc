"""The one scorer: the log-probability and entropy of every completion token, and its value if there is a critic."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl.trainer.utils import selective_log_softmax_and_entropy

from exp.rollout.attention import layout_attention
from exp.rollout.fast_layers import lean_layers
from exp.rollout.packing import UNSCORED, Pack, Tokens, right_padded


@dataclass(frozen=True)
class TokenScores:
    log_probs: Tensor  # [completion tokens]
    entropy: Tensor | None
    values: Tensor | None = None  # of the state before each token
    balancing_loss: Tensor | None = None  # the experts', of the whole pass
    divergence: Tensor | None = None  # from a teacher's distribution

    @classmethod
    def joined(cls, parts: Sequence["TokenScores"]) -> "TokenScores":
        """Those of several sequences of one pass, end to end."""
        first, names = parts[0], ("log_probs", "entropy", "values", "divergence")
        known = [name for name in names if getattr(first, name) is not None and len(parts) > 1]
        return replace(first, **{name: torch.cat([getattr(part, name) for part in parts]) for name in known})

    def detached(self) -> "TokenScores":
        others = self.entropy, self.values, self.balancing_loss, self.divergence
        return TokenScores(self.log_probs.detach(), *(None if part is None else part.detach() for part in others))


def language_model(model: nn.Module) -> PreTrainedModel:
    """The policy's transformers model inside DDP, DeepSpeed, torch.compile and peft."""
    return next(_transformers(model))


def _transformers(model: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(model, PreTrainedModel):
        yield model
    else:
        for child in model.children():
            yield from _transformers(child)


@contextmanager
def packed(model: nn.Module) -> Iterator[None]:
    """Make `model` ready for `score_packed`, and for the backward pass that follows it."""

    def keep_scored(_: nn.Module, __: Any, inputs: dict[str, Any], output: Any) -> Any:
        # Of the ways to pick rows, only this one sums the gradients of a repeated row in a fixed order on any device.
        output.last_hidden_state = nn.functional.embedding(inputs["layout"].scored, output.last_hidden_state[0])[None]
        return output

    with ExitStack() as stack:
        for inner in _transformers(model):  # the policy, and a critic with a trunk of its own
            stack.enter_context(inner.base_model.register_forward_hook(keep_scored, with_kwargs=True))
            stack.enter_context(layout_attention(inner))
            stack.enter_context(lean_layers(inner))
        yield


def score_packed(
    model: Callable[..., Any], rows: Sequence[Tokens], device: torch.device, balances_experts: bool = False
) -> list[TokenScores]:
    """Score `rows` in one forward pass.

    `model` has TRL's fused head, which works through the vocabulary in chunks, and is called with all its
    wrappers on, since they reduce the gradients.
    """
    pack = Pack(rows, device, whole=balances_experts)
    # The layout's attention takes no mask, so this one reaches only the balancing loss, which weighs tokens by it.
    balancing = {"output_router_logits": True, "attention_mask": pack.uses} if balances_experts else {}
    output = model(
        input_ids=pack.input_ids,
        position_ids=pack.position_ids,
        layout=pack.layout,
        shift_labels=pack.labels,
        fused_lm_head=True,
        **_support(rows, pack.labels),
        **balancing,
    )
    return _by_row(output, 0, rows, balances_experts)


def score_padded(
    model: Callable[..., Any],
    rows: Sequence[Tokens],
    device: torch.device,
    plain_head_temperature: float | None,
    multiple: int = 1,
    balances_experts: bool = False,
) -> list[TokenScores]:
    """The same for a model that can't take packs. With a temperature, scores come from the model's own logits."""
    input_ids, attention_mask, labels = right_padded(rows, device, multiple)
    inputs: dict[str, Any] = {"input_ids": input_ids, "attention_mask": attention_mask}
    if balances_experts:
        inputs["output_router_logits"] = True
    if plain_head_temperature is None:
        output = model(**inputs, shift_labels=labels, fused_lm_head=True, **_support(rows, labels))
    else:
        output = dict(model(**inputs, use_cache=False))
        logits = output["logits"] / plain_head_temperature
        output["log_probs"], output["entropy"] = selective_log_softmax_and_entropy(logits, labels.clamp(min=0))
    return _by_row(output, labels != UNSCORED, rows, balances_experts)


def _support(rows: Sequence[Tokens], labels: Tensor) -> dict[str, Tensor]:
    """The candidates at each position that has a label, filled up with -1."""
    candidates = [ids for row in rows for ids in (row.candidates or ())[: len(row.completion_ids)]]
    if not candidates:
        return {}
    most = max(map(len, candidates))
    support = labels.new_full((*labels.shape, most), -1)
    support[labels != UNSCORED] = labels.new_tensor([[*ids, *[-1] * (most - len(ids))] for ids in candidates])
    return {"support_ids": support}


def _by_row(
    output: Mapping[str, Tensor], scored: Tensor | int, rows: Sequence[Tokens], balances_experts: bool
) -> list[TokenScores]:
    lengths = [len(row.completion_ids) for row in rows]
    balancing_loss = output.get("aux_loss") if balances_experts else None
    parts: list[Any] = [
        output[name][scored].split(lengths) if name in output else [None] * len(rows)
        for name in ("log_probs", "entropy", "values", "divergence")
    ]
    return [
        TokenScores(log_probs, entropy, values, balancing_loss, divergence)
        for log_probs, entropy, values, divergence in zip(*parts, strict=True)
    ]
