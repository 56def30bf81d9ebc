"""Settings that the configs of earlier releases lack."""

from fnmatch import fnmatchcase
from typing import Any

# Each with the default that does what was done before it existed. An entry is never removed.
_ADDED: dict[str, Any] = {
    "dataset.encoding": None,
    "dataset.ignore_columns": None,
    "algo.turns": "last",
}


def comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """These flattened settings without what only tells one release from another."""
    return {key: value for key, value in settings.items() if not _is_only_newer(key, value)}


def _is_only_newer(key: str, value: Any) -> bool:
    is_default = any(fnmatchcase(key, added) and value == default for added, default in _ADDED.items())
    return is_default or key == "dataset.read_as_version"


def migrated(values: dict[str, Any]) -> dict[str, Any]:
    """A saved config, saying what its release took for granted."""
    if not isinstance(values.get("dataset"), dict):
        return values
    return {**values, "dataset": {"read_as_version": 1, **values["dataset"]}}
