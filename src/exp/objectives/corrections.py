"""Factors on the tokens' losses, which leave tokens out or correct for the sampler. None has a gradient."""

import torch
from torch import Tensor

from exp.objectives.masked import reply_mean, reply_sum


def sampler_ratio(old_log_probs: Tensor, sampler_log_probs: Tensor, mask: Tensor, per_reply: bool) -> Tensor:
    """The importance weight for a sampler whose probabilities are not quite the trainer's (Yao et al., 2025)."""
    log_ratio = (old_log_probs - sampler_log_probs).nan_to_num(0).where(mask, 0)
    return (reply_sum(log_ratio, mask) if per_reply else log_ratio).exp()


def bounded(ratio: Tensor, low: float | None, high: float | None, truncate: bool) -> Tensor:
    """A ratio beyond the bounds is moved onto them, or else becomes 0."""
    within = ratio.clamp(-torch.inf if low is None else low, torch.inf if high is None else high)
    return within if truncate else ratio.where(ratio == within, 0)


def off_policy_mask(
    log_probs: Tensor, sampler_log_probs: Tensor, advantages: Tensor, mask: Tensor, threshold: float
) -> Tensor:
    """Leave out a bad reply that the policy has already moved far from (DeepSeek-V3.2, 2025)."""
    kl = reply_mean((sampler_log_probs - log_probs.detach()).nan_to_num(0), mask)
    return (advantages >= 0) | (kl <= threshold)


def high_entropy_mask(entropy: Tensor, mask: Tensor, all_entropies: Tensor, share: float) -> Tensor:
    """Keep the `share` of tokens at which the policy is least sure (Wang et al., 2025). `all_entropies` is flat."""
    return mask & (entropy >= torch.quantile(all_entropies, 1 - share)) if len(all_entropies) else mask
