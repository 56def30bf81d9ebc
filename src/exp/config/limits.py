"""The largest sizes that a run may ask for. Each is far above real use, and catches a slip of a few zeros."""

import math
from collections.abc import Mapping
from typing import Any

from exp.config.flat import flattened
from exp.config.measures import objectives
from exp.config.scale import MOST_IN_A_BATCH
from exp.config.schema import PartConfig, RunConfig
from exp.errors import UserError

MOST_IN_AN_EVALUATION = 10_000_000  # replies
MOST_PREFERENCES = 10_000  # in `eval.grid`
MOST_JOBS = 10_000  # in a sweep

LIMITS = {
    "trainer.num_generations": 10_000,
    "trainer.per_device_train_batch_size": 100_000,
    "trainer.gradient_accumulation_steps": 100_000,
    "trainer.steps_per_generation": 100_000,
    "trainer.generation_batch_size": MOST_IN_A_BATCH,
    "trainer.max_completion_length": 10_000_000,
    "trainer.dataloader_num_workers": 1_000,
    "eval.samples": 100_000,
    "eval.max_new_tokens": 10_000_000,
    "env.max_turns": 100_000,
    "env.threads": 10_000,
    "model.lora.r": 100_000,
    "hardware.processes": 1_000,
    "hardware.samplers": 1_000,
    "hardware.threads": 10_000,
}
_LIMITS_OF_A_PART = {"samples": LIMITS["eval.samples"], "max_new_tokens": LIMITS["eval.max_new_tokens"]}
_GENERATED = {"dataset.size": 10_000_000, "dataset.eval_size": 10_000_000}
# By `_target_`, since a user's own algorithm or dataset may mean something else by the same name.
LIMITS_OF_TARGETS = {
    "exp.algos.pairs.MakePairs": {"algo.samples": 100_000, "algo.threads": 10_000},
    "exp.algos.ric.RewardsInContext": {"algo.round_samples": 10_000_000},
    "exp.data.named.gym.load_gym": _GENERATED,
    "exp.data.named.episodes.load_episodes": _GENERATED,
    "exp.data.named.products.load_products": _GENERATED,
}


def check_limits(config: RunConfig) -> None:
    """Before any other check, some of which count up to these sizes."""
    of_algo, of_dataset = (LIMITS_OF_TARGETS.get(section.target, {}) for section in (config.algo, config.dataset))
    _check(flattened(config.model_dump()), LIMITS | of_algo | of_dataset)
    if (count := preferences_in_grid(config)) > MOST_PREFERENCES:
        raise UserError(f"eval.grid makes {count:,} preferences, over the limit of {MOST_PREFERENCES:,}. Lower it.")


def check_part_limits(part: PartConfig, key: str) -> None:
    own = {name: limit for name, limit in _LIMITS_OF_A_PART.items() if name in type(part).model_fields}
    own |= {name.removeprefix("dataset."): limit for name, limit in LIMITS_OF_TARGETS.get(part.target, {}).items()}
    _check(part.model_dump(), own, f"{key}.")


def _check(given: Mapping[str, Any], limits: Mapping[str, int], prefix: str = "") -> None:
    for name, limit in limits.items():
        if _as_number(given.get(name)) > limit:
            raise UserError(f"{prefix}{name}={given[name]} is over the limit of {limit:,}. Lower it.")


def preferences_in_grid(config: RunConfig) -> int:
    """Of a grid that was asked for, without making it."""
    grid, parts = config.eval.grid, max(1, len(objectives(config)))
    return len(grid) if isinstance(grid, list) else math.comb((grid or 1) + parts - 2, parts - 1)


def _as_number(value: Any) -> float:
    """What is no number is left to the check of its type."""
    try:
        return value if isinstance(value, int) else float(value)
    except (TypeError, ValueError):
        return 0
