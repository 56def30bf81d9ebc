"""`algo=ppo`: Proximal Policy Optimization (Schulman et al., 2017). Start reading at `trainer.py`.

It differs from TRL's former `PPOTrainer` in these ways:

- A reply always ends at its end token, and its score comes at that token, not one position later.
- All ranks' episodes are whitened and shuffled as one batch, and every token of a minibatch weighs the same. So the
  update depends neither on the number of ranks nor on `algo.token_budget`.
- Gradients are clipped, over policy and critic together.
- `objective/kl` and `objective/scores` are logged as `kl_per_reply` and `reward`.
"""

from exp.algos.ppo.algorithm import PPO

__all__ = ["PPO"]
