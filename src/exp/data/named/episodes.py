"""`dataset=episodes`: seeds, for an environment that makes up its own episodes."""

from typing import Any


def load_episodes(size: int = 1000, eval_size: float = 64, seed: int = 0) -> list[dict[str, Any]]:
    """Each row has a `seed`, and a `prompt` such as "Episode 7"."""
    count = size + int(eval_size)
    return [{"prompt": f"Episode {number}", "seed": number} for number in range(seed * count, (seed + 1) * count)]
