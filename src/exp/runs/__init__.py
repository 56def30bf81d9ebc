"""A run's folder: what it holds, and how that is written and read."""
