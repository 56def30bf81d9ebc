"""How much better a reply, or a token, did than expected.

`rewards` of [groups, samples] has a row for each prompt. NaN is a reply that no reward scored: it gets 0, and has no
part in its group's baseline. Equal rewards give exactly 0, where a rounding error would be scaled up into a signal.
"""

from typing import Literal

import torch
from torch import Tensor

Scale = Literal["group", "batch", "none"]

_SMALLEST_STD = 1e-4


def group_relative(rewards: Tensor, scale: Scale = "group") -> Tensor:
    """GRPO (Shao et al., 2024): each reward minus its group's mean, over a standard deviation.

    Dr. GRPO (Liu et al., 2025) divides by none, so that easy and hard prompts don't weigh more than the others.
    """
    advantages = _centered(rewards)
    if scale == "group":
        advantages = advantages / (std(rewards)[:, None] + _SMALLEST_STD)
    elif scale == "batch":
        advantages = advantages / (std(rewards.flatten()) + _SMALLEST_STD)
    return advantages.nan_to_num(0)


def gdpo(rewards: Tensor, weights: Tensor) -> Tensor:
    """GDPO (Liu et al., 2026): normalize each reward within the group, sum them, and scale the sums over the batch.

    `rewards` is [groups, samples, kinds], and `weights` [kinds]. The sums already have a mean of 0 in every group.
    """
    each = torch.stack([group_relative(one_kind) for one_kind in rewards.unbind(-1)], -1)
    summed = (each * weights).sum(-1).where(~rewards.isnan().all(-1), torch.nan)
    return (summed / (std(summed.flatten()) + _SMALLEST_STD)).nan_to_num(0)


def leave_one_out(rewards: Tensor) -> Tensor:
    """RLOO (Ahmadian et al., 2024): each reward minus the mean of its group's others."""
    scored = (~rewards.isnan()).sum(-1, keepdim=True)
    return (_centered(rewards) * scored / (scored - 1).clamp(min=1)).nan_to_num(0)


def standardized(advantages: Tensor) -> Tensor:
    """To a mean of 0 and a standard deviation of 1 over the whole batch."""
    return group_relative(advantages.reshape(1, -1)).view_as(advantages)


def std(rewards: Tensor) -> Tensor:
    """Over the last dimension, and NaN where fewer than two are scored."""
    scored = (~rewards.isnan()).sum(-1)
    return (_centered(rewards).square().nansum(-1) / (scored - 1)).sqrt().where(scored > 1, torch.nan)


def _centered(rewards: Tensor) -> Tensor:
    # Measured from the lowest, equal rewards are exactly 0, and so is their mean.
    above_lowest = rewards - rewards.nan_to_num(torch.inf).amin(-1, keepdim=True)
    return above_lowest - above_lowest.nanmean(-1, keepdim=True)


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """For PPO: every token pays for its KL, and a reply's final token also earns its score. `scores` is [replies]."""
    is_final = mask & (mask.cumsum(-1) == mask.sum(-1, keepdim=True))
    return scores[:, None].where(is_final, 0) - kl_coef * kl.where(mask, 0)


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation (Schulman et al., 2016), over [replies, tokens]. Nothing follows the last."""
    advantages = torch.zeros_like(rewards)
    next_value = next_advantage = rewards.new_zeros(len(rewards))
    for t in reversed(range(rewards.shape[1])):
        td_error = rewards[:, t] + gamma * next_value - values[:, t]
        advantages[:, t] = td_error + gamma * lam * next_advantage
        # A masked token is no step in time: what follows it is handed on unchanged.
        next_value = values[:, t].where(mask[:, t], next_value)
        next_advantage = advantages[:, t].where(mask[:, t], next_advantage)
    return advantages.where(mask, 0)
