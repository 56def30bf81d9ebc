"""Each token's loss, the factors that correct it, and how it is averaged. `log_ratio` is log(policy / old policy)."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from exp.objectives.masked import reply_mean, reply_sum

Averaging = Literal["reply_mean", "reply_sum", "micro_batch_tokens", "batch_tokens", "constant"]


@dataclass(frozen=True)
class LossBatch:
    """What a loss is given. All are [replies, tokens], and 0 where `mask` is false."""

    log_probs: Tensor  # under the policy that is being trained, with gradients
    old_log_probs: Tensor  # under the policy that sampled
    ref_log_probs: Tensor  # under the reference, which is the starting model
    entropy: Tensor  # of the policy's distribution at each token, with gradients
    advantages: Tensor
    mask: Tensor  # true on the tokens that the policy wrote


def clipped_policy_loss(
    log_ratio: Tensor, advantages: Tensor, low: float, high: float, most: float | None = None
) -> tuple[Tensor, Tensor]:
    """PPO (Schulman et al., 2017): a ratio beyond [1 - low, 1 + high] gains nothing. Also says where that applied.

    `most` bounds the ratio of a bad action too, whose loss would otherwise have no limit (INTELLECT-2, 2025).
    """
    ratio = log_ratio.exp()
    plain = -advantages * (ratio if most is None else ratio.clamp(max=most))
    clipped = -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.maximum(plain, clipped), clipped > plain


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """The loss of each value, and whether it was clipped. Moving further than `limit` gains nothing."""
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - limit, old_values + limit) - returns).square()
    return 0.5 * torch.maximum(plain, clipped), clipped > plain


def cispo_loss(log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, most: float) -> Tensor:
    """CISPO (MiniMax-M1, 2025): clip the importance weight and not the update, so that every token keeps a gradient."""
    return -log_ratio.detach().exp().clamp(max=most) * advantages * log_probs


def sapo_loss(log_ratio: Tensor, advantages: Tensor, if_better: float, if_worse: float) -> Tensor:
    """SAPO (Gao et al., 2025): a sigmoid gate in place of the clip, with a temperature for each sign."""
    temperature = torch.where(advantages > 0, if_better, if_worse)
    return -advantages * torch.sigmoid(temperature * (log_ratio.exp() - 1)) * 4 / temperature


def vespo_weights(
    log_ratio: Tensor, advantages: Tensor, mask: Tensor, if_better: tuple[float, float], if_worse: tuple[float, float]
) -> Tensor:
    """VESPO (Shen et al., 2026): w^k e^(lambda (1 - w)) of the whole reply's ratio w, given (k, lambda) for each sign.

    The loss is these weights times -advantages * log_probs.
    """
    log_w = reply_sum(log_ratio.detach(), mask).clamp(math.log(1e-8), 20)
    k, decay = (torch.where(advantages >= 0, better, worse) for better, worse in zip(if_better, if_worse, strict=True))
    return (k * log_w + decay.clamp(min=1e-4) * (1 - log_w.exp())).exp()


def reply_weights(averaging: Averaging, lengths: Tensor, mean_length: Tensor, max_length: int) -> Tensor:
    """What the sum of each reply's token losses is multiplied by. `lengths` is [micro-batches, replies].

    They sum over a micro-batch to its loss. `mean_length` is that of the whole sampled batch, on all ranks.
    """
    divisors = {
        "reply_mean": lengths.clamp(min=1),  # GRPO: every reply counts the same, so a long one's tokens count less
        "reply_sum": torch.ones_like(lengths),  # RLOO, LUSPO
        "micro_batch_tokens": lengths.sum(-1, keepdim=True).clamp(min=1) / lengths.shape[-1],  # BNPO
        "batch_tokens": mean_length,  # DAPO (Yu et al., 2025): every token counts the same
        "constant": torch.full_like(lengths, max_length),  # Dr. GRPO
    }
    return (1 / (divisors[averaging] * lengths.shape[-1])).expand_as(lengths)


def sampler_ratio(old_log_probs: Tensor, sampler_log_probs: Tensor, mask: Tensor, per_reply: bool) -> Tensor:
    """The importance weight for a sampler whose probabilities are not quite the trainer's (Yao et al., 2025)."""
    log_ratio = (old_log_probs - sampler_log_probs).nan_to_num(0).where(mask, 0)
    return (reply_sum(log_ratio, mask) if per_reply else log_ratio).exp()


def bounded(ratio: Tensor, low: float | None, high: float | None, truncate: bool) -> Tensor:
    """A ratio beyond the bounds is moved onto them, or else becomes 0."""
    within = ratio.clamp(-torch.inf if low is None else low, torch.inf if high is None else high)
    return within if truncate else ratio.where(ratio == within, 0)


def is_clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """Where PPO's clipped loss has no gradient: the ratio has left its range, on the advantage's side."""
    return ((ratio < 1 - low) & (advantages < 0)) | ((ratio > 1 + high) & (advantages > 0))


def off_policy_mask(
    log_probs: Tensor, sampler_log_probs: Tensor, advantages: Tensor, mask: Tensor, threshold: float
) -> Tensor:
    """Leave out a bad reply that the policy has already moved far from (DeepSeek-V3.2, 2025)."""
    kl = reply_mean((sampler_log_probs - log_probs.detach()).nan_to_num(0), mask)
    return (advantages >= 0) | (kl <= threshold)


def high_entropy_mask(entropy: Tensor, mask: Tensor, all_entropies: Tensor, share: float) -> Tensor:
    """Keep the `share` of tokens at which the policy is least sure (Wang et al., 2025). `all_entropies` is flat."""
    return mask & (entropy >= torch.quantile(all_entropies, 1 - share)) if len(all_entropies) else mask
