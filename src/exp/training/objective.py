"""`algo.advantage` and `algo.loss`: the user's own functions, and the checks that make them safe on the fast path."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from exp.config.components import import_object
from exp.errors import UserCodeError, UserError, first_line
from exp.objectives.losses import LossBatch
from exp.user_code.calls import exits_as_errors
from exp.user_code.isolation import OwnSettings, loading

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
    settings: OwnSettings = field(default_factory=OwnSettings, compare=False, repr=False)

    @classmethod
    def load(cls, setting: str, path: str | None, kwargs: dict[str, Any] | None) -> "UserFunction | None":
        if path is None:
            if kwargs:
                raise UserError(f"{setting}_kwargs are for a function of your own. Set {setting}=module.function.")
            return None
        function, settings = import_object(path, setting), OwnSettings()
        try:
            if isinstance(function, type):  # as for a reward, the settings then make its instance
                with loading(f"{setting}={path}", settings):
                    function, kwargs = function(**(kwargs or {})), None
            inspect.signature(function).bind(None, **(kwargs or {}))
        except TypeError as error:
            raise UserError(f"{setting}={path} must take one argument, and {setting}_kwargs: {error}.") from None
        return cls(setting, path, partial(function, **(kwargs or {})), settings)

    def __str__(self) -> str:
        return f"{self.setting}={self.path}"

    def __call__(self, argument: Any, like: Tensor, shape: str) -> Tensor:
        try:
            with exits_as_errors(str(self)), self.settings.applied():
                result = self.function(argument)
        except (UserError, UserCodeError):
            raise
        except Exception as error:
            raise UserCodeError(f"{self} raised {type(error).__name__}: {first_line(error)}") from error
        if not isinstance(result, Tensor) or result.shape != like.shape:
            found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise UserError(f"{self} returned {found}. It must return a tensor of {shape}, here {list(like.shape)}.")
        if result.is_complex():
            raise UserError(f"{self} returned complex numbers. It must return real ones.")
        return result.to(like.device, torch.float32)


class _WatchedBatch(LossBatch):
    """Tells whether the loss looks at the reference, which is kept only if something does."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "ref_log_probs":
            vars(self)["read_reference"] = True
            if value is None:
                raise UserError("algo.loss reads ref_log_probs only at times, so none was kept. Read it every time.")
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
                self._check_advantage(groups, samples)
            if self.loss:
                self._check_loss(_trial_batch())
                self._check_loss(_trial_batch(drift=0))  # as in a first step
        except UserCodeError as error:
            raise UserError(f"On made-up values, {error}") from error

    def describe(self) -> list[tuple[str, str]]:
        """For the plan."""
        lines = [("own", f"advantage: {self.advantage.path}")] if self.advantage else []
        return [*lines, ("own", f"loss: {self.loss.path}")] if self.loss else lines

    def _losses(self, batch: LossBatch) -> Tensor:
        assert self.loss
        mask = batch.mask.clone()
        losses = self.loss(batch, mask, "[replies, tokens], which is masked and averaged for you").where(mask, 0)
        if not losses.isfinite().all():
            raise UserCodeError(f"{self.loss} returned NaN or infinity for a token that is learnt from.")
        return losses

    def _check_advantage(self, groups: int, samples: int) -> None:
        assert self.advantage
        rewards = torch.rand(groups, samples, generator=torch.Generator().manual_seed(0))
        self.advantages(rewards)
        if self.advantage(rewards.clone(), rewards, "[groups, samples]").isnan().all():
            raise UserError(f"{self.advantage} returned only NaN for rewards that all differ. Return numbers.")

    def _check_loss(self, whole: LossBatch) -> None:
        together = self._losses(_copy(whole))
        if not together.requires_grad:
            raise UserError(f"{self.loss} has no gradient. Compute it from batch.log_probs or batch.entropy.")
        replies = [_copy(whole, (slice(n, n + 1), slice(length))) for n, length in enumerate(_TRIAL_LENGTHS)]
        apart = torch.cat([self._losses(reply)[0] for reply in replies])
        of_together, of_apart = (_gradients(losses, whole) for losses in (together, apart))
        if not of_together.isfinite().all():
            raise UserError(
                f"{self.loss} has a NaN or infinite gradient, as a root has at 0. A reply may have one token, and "
                "log_probs often equal old_log_probs and ref_log_probs. Add a small number there."
            )
        check_is_sum_over_replies(apart, together[whole.mask], str(self.loss))
        check_is_sum_over_replies(of_apart, of_together, str(self.loss))


def check_is_sum_over_replies(apart: Tensor, together: Tensor, culprit: str) -> None:
    tolerance = 1e-4 * float(together.detach().nan_to_num(0, 0, 0).abs().max()) + 1e-7
    if not torch.allclose(apart, together, rtol=0, atol=tolerance, equal_nan=True):
        raise UserError(f"{culprit} {_COUPLED}")


def _gradients(losses: Tensor, batch: LossBatch) -> Tensor:
    found = torch.autograd.grad(losses.sum(), (batch.log_probs, batch.entropy), materialize_grads=True)
    return torch.cat([gradient[batch.mask] for gradient in found])


def _copy(batch: LossBatch, part: Any = ...) -> LossBatch:
    """So that a function that changes its inputs in place spoils nothing."""
    tensors = (vars(batch)[each.name] for each in fields(LossBatch))
    return _WatchedBatch(*(None if tensor is None else tensor[part].clone() for tensor in tensors))  # type: ignore[arg-type]


def _trial_batch(drift: float = 1) -> LossBatch:
    mask = torch.arange(max(_TRIAL_LENGTHS)) < torch.tensor(_TRIAL_LENGTHS)[:, None]
    noise = torch.rand(4, *mask.shape, generator=torch.Generator().manual_seed(0))
    log_probs = -0.5 - 2 * noise[0]
    advantages = torch.tensor([1.2, -0.7, 0.3, -1.5, 0.0])[:, None]
    parts = log_probs, *(log_probs + drift * (noise[1:3] - 0.5)), 0.1 + 2 * noise[3], advantages
    now, old, ref, entropy, advantages = (part.where(mask, 0) for part in parts)
    return LossBatch(now.requires_grad_(), old, ref, entropy.requires_grad_(), advantages, mask)
