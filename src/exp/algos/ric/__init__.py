"""`algo=ric`: Rewards-in-Context (Yang et al., 2024). One model, steered by the scores that its prompt asks for."""

from exp.algos.ric.algorithm import RewardsInContext

__all__ = ["RewardsInContext"]
