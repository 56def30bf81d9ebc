"""A preference shares out a run's objectives: its rewards whose weight is not 0, in their order."""

import itertools
import math
from collections.abc import Sequence

from exp.config.schema import RunConfig
from exp.errors import UserError

Preference = dict[str, float]

_ROUNDING = 0.002  # lets [0.333,0.333,0.333] through


def objectives(config: RunConfig) -> list[str]:
    return [name for name, reward in config.reward.items() if reward.weight]


def several_objectives(config: RunConfig, needed_by: str) -> list[str]:
    if len(names := objectives(config)) < 2:
        raise UserError(
            f"{needed_by} trades off two or more rewards whose weight is not 0, and the run has {len(names)}. "
            "List them, as in 'reward=[helpful,harmless]'."
        )
    return names


def preference_of(config: RunConfig) -> Preference | None:
    if config.preference is None:
        return None
    return as_preference(config.preference, several_objectives(config, "preference"), "preference")


def with_preference_checked(config: RunConfig) -> RunConfig:
    if config.eval.grid is not None:
        several_objectives(config, "eval.grid")
        grid_of(config)
    preference = preference_of(config)
    return config.model_copy(update={"preference": preference and list(preference.values())})


def grid_of(config: RunConfig) -> list[Preference]:
    names, grid = objectives(config), config.eval.grid
    if isinstance(grid, list):
        return [as_preference(point, names, "eval.grid") for point in grid]
    return [
        dict(zip(names, point, strict=True)) for point in simplex(len(names), grid or (11 if len(names) < 3 else 5))
    ]


def even(names: Sequence[str]) -> Preference:
    return dict.fromkeys(names, 1 / len(names))


def simplex(parts: int, points_per_edge: int) -> list[list[float]]:
    """Every way to share out `points_per_edge - 1` equal pieces, with the first part's share rising."""
    pieces = points_per_edge - 1
    cuts = itertools.combinations_with_replacement(range(pieces + 1), parts - 1)
    return [[(high - low) / pieces for low, high in itertools.pairwise((0, *cut, pieces))] for cut in cuts]


def as_preference(given: float | Sequence[float], names: Sequence[str], setting: str) -> Preference:
    """For two objectives, the first one's share is enough."""
    shares = list(given) if isinstance(given, Sequence) else [given, round(1 - given, 12)]
    if len(shares) != len(names):
        raise UserError(f"{setting}={given} needs {len(names)} numbers, one for each of {', '.join(names)}.")
    if not (min(shares) >= 0 and math.isclose(total := sum(shares), 1, abs_tol=_ROUNDING)):
        raise UserError(f"{setting}={given}: the shares must each be between 0 and 1, and sum to 1.")
    scale = 1 if math.isclose(total, 1) else total
    return {name: share / scale for name, share in zip(names, shares, strict=True)}
