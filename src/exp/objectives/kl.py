"""How far the policy is from another, estimated from tokens that it drew (Schulman, 2020)."""

from typing import Literal

from torch import Tensor

KLEstimator = Literal["k1", "k3"]


def kl_estimate(log_probs: Tensor, other_log_probs: Tensor, estimator: KLEstimator) -> Tensor:
    """KL(policy || other) at each token. Both estimators are unbiased; k3 is also never negative."""
    log_ratio = other_log_probs - log_probs
    return -log_ratio if estimator == "k1" else log_ratio.expm1() - log_ratio


def importance_weighted_kl(log_probs: Tensor, old_log_probs: Tensor, ref_log_probs: Tensor) -> Tensor:
    """k3 times the probability ratio, which makes its gradient unbiased too (DeepSeek-V3.2, 2025)."""
    return kl_estimate(log_probs, ref_log_probs, "k3") * (log_probs - old_log_probs).exp()


def adapted_kl_coef(kl_coef: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """The controller of Ziegler et al. (2019): up to 20% a horizon, toward the coefficient that holds `target`."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * episodes / horizon)
