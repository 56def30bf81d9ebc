"""Algorithms that learn from given replies: SFT, DPO, and training a reward model."""
