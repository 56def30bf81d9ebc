"""`algo=ppo`: Proximal Policy Optimization (Schulman et al., 2017). Start reading at `trainer.py`."""

from exp.algos.ppo.algorithm import PPO

__all__ = ["PPO"]
