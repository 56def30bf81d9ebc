"""The output layer's scores on a CPU, where TRL's fused head has no kernel and makes a dozen passes over the logits."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from trl.kernels import ChunkedLogProbFunction

from exp.private import fused_head_kernel

_TOKENS_AT_ONCE = 96  # fewer would wait for the weights, and more would not stay in the cache
_VOCABULARY_CHUNK = 1024  # for TRL's own function, likewise
_FIELDS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "score_log_probs")  # TRL's order


def quick_head(device: torch.device, as_trained: bool = False) -> AbstractContextManager[None]:
    """With `as_trained`, a frozen head rounds as one that is trained does."""
    return fused_head_kernel(_CPUHead(as_trained)) if device.type == "cpu" else nullcontext()


@dataclass(frozen=True)
class _CPUHead:
    """Stands in for TRL's function, and passes on to it what is unusual."""

    as_trained: bool

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        _: int,
        softcap: float | None,
        scale: float,
        outputs: tuple[str, ...],
        *chosen_ids: Tensor | None,
    ) -> Any:
        def by_trl(states: Tensor) -> Any:
            options = temperature, _VOCABULARY_CHUNK, softcap, scale, outputs, *chosen_ids
            return ChunkedLogProbFunction.apply(states, weight, bias, targets, *options)

        is_trained = self.as_trained or (torch.is_grad_enabled() and weight.requires_grad)
        if is_trained or softcap or bias is not None or any(ids is not None for ids in chosen_ids):
            return by_trl(hidden)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else hidden.dtype
        states = hidden.to(dtype) if torch.is_grad_enabled() else hidden.detach().to(dtype)
        return _FrozenHead.apply(states, weight.detach().to(dtype), targets, scale / temperature, outputs, by_trl)


class _FrozenHead(torch.autograd.Function):
    """A log-probability's gradient is found with it, while the logits are there, and later only scaled."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, outputs: tuple[str, ...], by_trl: Any
    ) -> Any:
        wanted = {*outputs, *(["slope"] if ctx.needs_input_grad[0] else [])}
        with torch.autocast("cpu", enabled=False):
            chunks = zip(hidden.split(_TOKENS_AT_ONCE), targets.split(_TOKENS_AT_ONCE), strict=True)
            parts = [_scores(states, weight, ids[:, None], scale, wanted) for states, ids in chunks]
        found = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(found[name] for name in _FIELDS[2:] if name in found))
        ctx.save_for_backward(hidden, found.get("slope"))
        ctx.scale, ctx.by_trl = scale, by_trl
        return tuple(map(found.get, _FIELDS))

    @staticmethod
    def backward(ctx: Any, of_log_probs: Tensor | None, of_entropy: Tensor | None, *_: None) -> Any:
        hidden, slope = ctx.saved_tensors
        gradient = torch.zeros_like(slope) if of_log_probs is None else slope * (ctx.scale * of_log_probs[:, None])
        if of_entropy is not None and of_entropy.any():
            with torch.enable_grad():
                states = hidden.detach().requires_grad_()
                gradient = gradient + torch.autograd.grad(ctx.by_trl(states)[1], states, of_entropy)[0]
        return gradient, None, None, None, None, None


def _scores(hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, wanted: set[str]) -> dict[str, Tensor]:
    """`targets` is [tokens, 1]. The slope is the gradient of the target's log-probability, but for the scale."""
    logits = linear(hidden, weight).float()
    if scale != 1:
        logits *= scale
    found = {"mean_logits": logits.mean(-1)} if "mean_logits" in wanted else {}
    if "is_top1" in wanted:
        found["is_top1"] = logits.argmax(-1) == targets[:, 0]
    logits -= logits.amax(-1, keepdim=True)
    weights = logits.exp()
    # Summed without the target, whose probability may round to 1 while the rest still matters.
    own_logit, own = logits.gather(1, targets), weights.gather(1, targets)
    others = weights.scatter_(1, targets, 0).sum(-1, keepdim=True)
    total = own + others
    log_total = torch.where(own == 1, others.log1p(), total.log())
    found["log_probs"] = (own_logit - log_total)[:, 0]
    if "entropy" in wanted:
        found["entropy"] = (log_total - (logits.mul_(weights).sum(-1, keepdim=True) + own * own_logit) / total)[:, 0]
    if "log_sum_sq_probs" in wanted:
        found["log_sum_sq_probs"] = ((weights.norm(dim=-1, keepdim=True) ** 2 + own**2).log() - 2 * log_total)[:, 0]
    if "slope" in wanted:
        found["slope"] = (weights.scatter_(1, targets, -others).to(weight.dtype) @ weight) / -total
    return found
