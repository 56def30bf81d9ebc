"""`algo=ric`: Rewards-in-Context (Yang et al., 2024). One model, steered by the scores that its prompt asks for.

1. Every reward scores the dataset's replies. The z-scores go at the end of the prompt, as in `<rm1_score> 0.3
   <rm2_score> -1.2`, and the model is fine-tuned on the reply. Rewards never see those scores.
2. Each round asks for all objectives high but a random one. Its replies are labelled with the scores that they really
   got, and the best on any objective are learnt, mixed with the dataset's.
3. In use, a preference w asks for low + f(w) x (high - low), where f is `algo.mapping`.

One optimizer and one schedule run through all stages.
"""

from exp.algos.ric.algorithm import RewardsInContext

__all__ = ["RewardsInContext"]
