"""Rewards, all with TRL's signature, and their weighted sum."""
