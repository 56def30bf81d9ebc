"""Environments answer the model, turn by turn, and say what it has earned."""

from exp.environments.protocol import Environment, EpisodeFailed, Step

__all__ = ["Environment", "EpisodeFailed", "Step"]
