"""`algo.advantage` and `algo.loss`: the user's own functions, and the checks that make them safe on the fast path."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from exp.config.components import import_object
from exp.errors import UserCodeError, UserError, first_line
from exp.objectives.losses import LossBatch

_TRIAL_LENGTHS = (7, 3, 5, 1, 4)
_COUPLED = (
    "gives a reply another loss or gradient beside other replies or more padding. A step's replies go through the "
    "model in several passes, so each token's loss may depend on its own reply alone: use batch.mask, sum only over "
    "the last dimension, and draw no random numbers. Compare replies in algo.advantage; the averaging is done for you."
)


@dataclass(frozen=True)
class UserFunction:
    setting: str
    path: str
    function: Callable[..., Any]

    @classmethod
    def load(cls, setting: str, path: str | None, kwargs: dict[str, Any] | None) -> "UserFunction | None":
        if path is None:
            if kwargs:
                raise UserError(f"{setting}_kwargs are for a function of your own. Set {setting}=module.function.")
            return None
        function = import_object(path, setting)
        try:
            inspect.signature(function).bind(None, **(kwargs or {}))
        except TypeError as error:
            raise UserError(f"{setting}={path} must take one argument, and {setting}_kwargs: {error}.") from None
        return cls(setting, path, partial(function, **(kwargs or {})))

    def __str__(self) -> str:
        return f"{self.setting}={self.path}"

    def __call__(self, argument: Any, like: Tensor, shape: str) -> Tensor:
        try:
            result = self.function(argument)
        except UserError:
            raise
        except Exception as error:
            raise UserCodeError(f"{self} raised {type(error).__name__}: {first_line(error)}") from error
        if not isinstance(result, Tensor) or result.shape != like.shape:
            found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise UserError(f"{self} returned {found}. It must return a tensor of {shape}, here {list(like.shape)}.")
        return result.to(like.device, torch.float32)


class _WatchedBatch(LossBatch):
    """Tells whether the loss looks at the reference, which is kept only if something does."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "ref_log_probs":
            vars(self)["read_reference"] = True
            if value is None:
                raise UserError("algo.loss reads ref_log_probs only at times, so none was kept. Set trainer.beta=1.")
        return value


@dataclass(frozen=True)
class UserObjective:
    advantage: UserFunction | None = None
    loss: UserFunction | None = None

    def advantages(self, rewards: Tensor) -> Tensor:
        """[groups, samples]. A reply whose reward or advantage is NaN gets 0."""
        assert self.advantage
        advantages = self.advantage(rewards.clone(), rewards, "[groups, samples]").detach()
        if advantages[~rewards.isnan()].isinf().any():
            raise UserError(f"{self.advantage} returned infinity. Add a small number to what you divide by.")
        return advantages.where(~(rewards.isnan() | advantages.isnan()), 0)

    def token_losses(self, batch: LossBatch) -> Tensor:
        return self._losses(_copy(batch))

    @cached_property
    def reads_reference(self) -> bool:
        if self.loss:
            self._losses(trial := _copy(_trial_batch()))
            return "read_reference" in vars(trial)
        return False

    def check(self, groups: int, samples: int) -> None:
        """Try the functions on made-up values, before anything loads."""
        try:
            if self.advantage:
                self.advantages(torch.rand(groups, samples, generator=torch.Generator().manual_seed(0)))
            if self.loss:
                self._check_loss()
        except UserCodeError as error:
            raise UserError(f"On made-up values, {error}") from error

    def check_is_sum_over_replies(self, in_passes: Tensor, together: Tensor, replies: Sequence[int]) -> None:
        """A loss may couple replies only on values that the trial didn't have."""
        if self.loss and not _is_close(in_passes[replies], together[replies]):
            raise UserError(f"{self.loss} {_COUPLED}")

    def describe(self) -> list[tuple[str, str]]:
        """For the plan."""
        lines = [("advantage", f"by {self.advantage.path}")] if self.advantage else []
        return [*lines, ("loss", f"by {self.loss.path}")] if self.loss else lines

    def _losses(self, batch: LossBatch) -> Tensor:
        assert self.loss
        mask = batch.mask.clone()
        losses = self.loss(batch, mask, "[replies, tokens], which is masked and averaged for you").where(mask, 0)
        if not losses.isfinite().all():
            raise UserCodeError(f"{self.loss} returned NaN or infinity for a token that is learnt from.")
        return losses

    def _check_loss(self) -> None:
        whole = _trial_batch()
        together = self._losses(_copy(whole))
        if not together.requires_grad:
            raise UserError(f"{self.loss} has no gradient. Compute it from batch.log_probs or batch.entropy.")
        replies = [_copy(whole, (slice(n, n + 1), slice(length))) for n, length in enumerate(_TRIAL_LENGTHS)]
        apart = torch.cat([self._losses(reply)[0] for reply in replies])
        inputs = (whole.log_probs, whole.entropy)
        gradients = (torch.autograd.grad(one.sum(), inputs, materialize_grads=True) for one in (together, apart))
        pairs: Iterable[tuple[Tensor, Tensor]] = [(together[whole.mask], apart), *zip(*gradients, strict=True)]
        if not all(_is_close(a[whole.mask], b[whole.mask]) if a.dim() == 2 else _is_close(a, b) for a, b in pairs):
            raise UserError(f"{self.loss} {_COUPLED}")


def _copy(batch: LossBatch, part: Any = ...) -> LossBatch:
    """So that a function that changes its inputs in place spoils nothing."""
    tensors = (vars(batch)[field.name] for field in fields(LossBatch))
    return _WatchedBatch(*(None if tensor is None else tensor[part].clone() for tensor in tensors))  # type: ignore[arg-type]


def _trial_batch() -> LossBatch:
    mask = torch.arange(max(_TRIAL_LENGTHS)) < torch.tensor(_TRIAL_LENGTHS)[:, None]
    noise = torch.rand(4, *mask.shape, generator=torch.Generator().manual_seed(0))
    log_probs = -0.5 - 2 * noise[0]
    advantages = torch.tensor([1.2, -0.7, 0.3, -1.5, 0.0])[:, None]
    parts = log_probs, log_probs + 0.8 * (noise[1] - 0.5), log_probs + noise[2] - 0.5, 0.1 + 2 * noise[3], advantages
    now, old, ref, entropy, advantages = (part.where(mask, 0) for part in parts)
    return LossBatch(now.requires_grad_(), old, ref, entropy.requires_grad_(), advantages, mask)


def _is_close(values: Tensor, others: Tensor) -> bool:
    tolerance = 1e-4 * float(values.detach().abs().max()) + 1e-7 if values.numel() else 0
    return torch.allclose(values, others, rtol=0, atol=tolerance)
