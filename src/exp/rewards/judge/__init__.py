"""`reward=judge`: a language model grades replies by a rubric."""

from exp.rewards.judge.reward import Judge

__all__ = ["Judge"]
