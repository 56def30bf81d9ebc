"""The on-policy step, and what every trainer shares. Start reading at `step.py`."""
