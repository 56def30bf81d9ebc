"""How far the student's distribution over the next token is from the teacher's. Inputs are [tokens, vocabulary]."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_NEVER = -1e4  # a log-probability whose probability is 0, and whose differences are finite


def divergence(student_log_probs: Tensor, teacher_log_probs: Tensor, beta: float) -> Tensor:
    """The generalized Jensen-Shannon divergence of GKD (Agarwal et al., 2024), at each token.

    At a `beta` of 1 it is the reverse KL, KL(student || teacher), and at 0 the forward KL.
    """
    if beta == 1:
        return _kl(student_log_probs, teacher_log_probs)
    if beta == 0:
        return _kl(teacher_log_probs, student_log_probs)
    mixture = torch.logaddexp(student_log_probs + math.log1p(-beta), teacher_log_probs + math.log(beta))
    return beta * _kl(teacher_log_probs, mixture) + (1 - beta) * _kl(student_log_probs, mixture)


def with_one_end(log_probs: Tensor, end_ids: Sequence[int]) -> Tensor:
    """Make ending the reply one outcome, whichever token does it: the first gets the probability of all."""
    if len(end_ids) < 2:
        return log_probs
    ends = torch.tensor(end_ids, device=log_probs.device)
    ending = log_probs[:, ends].logsumexp(-1, keepdim=True)
    return log_probs.index_copy(
        -1, ends, torch.cat([ending, ending.new_full((len(ending), len(ends) - 1), _NEVER)], -1)
    )


def _kl(log_probs: Tensor, other_log_probs: Tensor) -> Tensor:
    return (log_probs.exp() * (log_probs - other_log_probs)).sum(-1)
