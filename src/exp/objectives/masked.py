"""Statistics over the tokens that the policy wrote.

Here and in the other objectives, tensors are [replies, tokens] unless noted. `mask` is true on those tokens; whatever
stands at the others (padding, a tool's output) changes no result.
"""

import torch
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return values[mask].sum() / mask.sum().clamp(min=1)


def masked_variance(values: Tensor, mask: Tensor) -> Tensor:
    return (values[mask] - masked_mean(values, mask)).square().sum() / (mask.sum() - 1).clamp(min=1)


def reply_sum(values: Tensor, mask: Tensor) -> Tensor:
    """[replies, 1]"""
    return values.where(mask, 0).sum(-1, keepdim=True)


def reply_mean(values: Tensor, mask: Tensor) -> Tensor:
    """[replies, 1]"""
    return reply_sum(values, mask) / mask.sum(-1, keepdim=True).clamp(min=1)


def whiten(values: Tensor, mask: Tensor, keep_mean: bool = False) -> Tensor:
    mean = masked_mean(values, mask)
    whitened = (values - mean) * torch.rsqrt(masked_variance(values, mask) + 1e-8)
    return (whitened + mean if keep_mean else whitened).where(mask, 0)


def explained_variance(values: Tensor, returns: Tensor, mask: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for a constant one, and NaN if the returns are all the same."""
    spread = masked_variance(returns, mask)
    return (1 - masked_variance(returns - values, mask) / spread).where(spread > 0, torch.nan)
