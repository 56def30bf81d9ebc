"""Settings that the configs of earlier releases lack."""

from fnmatch import fnmatchcase
from typing import Any

# Each with the default that does what was done before it existed. An entry is never removed.
_ADDED_TO_REWARDS: dict[str, dict[str, Any]] = {
    "exp.rewards.verifiable.Accuracy": {"leading_zeros": "keep"},
    "exp.rewards.function.from_function": {"messages": False, "factory": False},
}
_ADDED: dict[str, Any] = {
    "scale": "quick",
    "dataset.encoding": None,
    "dataset.ignore_columns": None,
    "model.lora.tokens": [],
    "export.merge_dtype": "auto",
    "export.weights": "last",
    "algo.turns": "last",
    **dict.fromkeys(("eval.measure", "eval.patience", "reward.*.at_least", "reward.*.at_most")),
    **{"bounds.rate": 0.1, "bounds.damping": 3.0, "bounds.max_multiplier": 10.0},
    "algo.levels": None,
    "algo.keep_thoughts": False,
    "algo.dynamic_sampling": None,
    **dict.fromkeys(("algo.advantage", "algo.advantage_kwargs", "algo.loss", "algo.loss_kwargs")),
    **{f"reward.*.{name}": default for added in _ADDED_TO_REWARDS.values() for name, default in added.items()},
}


def comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """These flattened settings without what only tells one release from another."""
    return {key: value for key, value in settings.items() if not _is_only_newer(key, value)}


def _is_only_newer(key: str, value: Any) -> bool:
    is_default = any(fnmatchcase(key, added) and value == default for added, default in _ADDED.items())
    return is_default or key == "dataset.read_as_version"


def only_newer_arguments(target: str, arguments: dict[str, Any]) -> set[str]:
    """Those of a reward's that an earlier release didn't have, and that change no score."""
    added = _ADDED_TO_REWARDS.get(target.replace(":", "."), {})
    return {name for name, default in added.items() if arguments.get(name) == default}


def migrated(values: dict[str, Any]) -> dict[str, Any]:
    """A saved config, saying what its release took for granted."""
    if not isinstance(values.get("dataset"), dict):
        return values
    return {**values, "dataset": {"read_as_version": 1, **values["dataset"]}}
