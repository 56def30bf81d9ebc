"""The maths of PPO and RLOO, as plain functions.

Tensors are [replies, tokens] unless noted. `mask` is true on the tokens that the policy wrote; whatever stands at
the others (padding, a tool's output) changes no result.
"""

from typing import Literal

import torch
from torch import Tensor

KLEstimator = Literal["k1", "k3"]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return values[mask].sum() / mask.sum().clamp(min=1)


def masked_variance(values: Tensor, mask: Tensor) -> Tensor:
    return (values[mask] - masked_mean(values, mask)).square().sum() / (mask.sum() - 1).clamp(min=1)


def whiten(values: Tensor, mask: Tensor, keep_mean: bool = False) -> Tensor:
    mean = masked_mean(values, mask)
    whitened = (values - mean) * torch.rsqrt(masked_variance(values, mask) + 1e-8)
    return (whitened + mean if keep_mean else whitened).where(mask, 0)


def kl_estimate(log_probs: Tensor, other_log_probs: Tensor, estimator: KLEstimator) -> Tensor:
    """KL(policy || other), from tokens that the policy drew. Both are unbiased; k3 is also never negative."""
    log_ratio = other_log_probs - log_probs
    return -log_ratio if estimator == "k1" else log_ratio.expm1() - log_ratio


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """Every token pays for its KL, and a reply's final token also earns its score. `scores` is [replies]."""
    is_final = mask & (mask.cumsum(-1) == mask.sum(-1, keepdim=True))
    return scores[:, None].where(is_final, 0) - kl_coef * kl.where(mask, 0)


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation (Schulman et al., 2016). Nothing is earned after the final token."""
    advantages = torch.zeros_like(rewards)
    next_value = next_advantage = rewards.new_zeros(len(rewards))
    for t in reversed(range(rewards.shape[1])):
        surprise = rewards[:, t] + gamma * next_value - values[:, t]
        advantages[:, t] = surprise + gamma * lam * next_advantage
        # A masked token is no step in time: what follows it is handed on unchanged.
        next_value = values[:, t].where(mask[:, t], next_value)
        next_advantage = advantages[:, t].where(mask[:, t], next_advantage)
    return advantages.where(mask, 0)


def clipped_policy_loss(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """The loss of each action, and whether it was clipped. A ratio beyond [1 - low, 1 + high] gains nothing."""
    ratio = log_ratio.exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.maximum(plain, clipped), clipped > plain


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """The loss of each value, and whether it was clipped. Moving further than `limit` gains nothing."""
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - limit, old_values + limit) - returns).square()
    return 0.5 * torch.maximum(plain, clipped), clipped > plain


def explained_variance(values: Tensor, returns: Tensor, mask: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for a constant one, and NaN if the returns are all the same."""
    spread = masked_variance(returns, mask)
    return (1 - masked_variance(returns - values, mask) / spread).where(spread > 0, torch.nan)


def adapted_kl_coef(kl_coef: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """The controller of Ziegler et al. (2019): up to 20% a horizon, toward the coefficient that holds `target`."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * episodes / horizon)


def leave_one_out(rewards: Tensor) -> Tensor:
    """Each reward of [groups, samples] minus the mean of its group's others. NaN is no reward, and gets 0."""
    scored = ~rewards.isnan()
    # Measured from the group's lowest, equal rewards are exactly 0 and leave no rounding error.
    above_lowest = (rewards - rewards.where(scored, torch.inf).amin(-1, keepdim=True)).where(scored, 0)
    others = scored.sum(-1, keepdim=True) - 1
    baseline = (above_lowest.sum(-1, keepdim=True) - above_lowest) / others.clamp(min=1)
    return (above_lowest - baseline).where(scored, 0)
