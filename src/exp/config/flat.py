"""Settings by their dotted keys."""

from collections.abc import Callable
from typing import Any


def flattened(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def is_under(key: str, names: tuple[str, ...]) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in names)


def each_text(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """With `change(name, text)` in place of every text, where `name` is the last part of its key."""
    if isinstance(value, dict):
        return {name: each_text(item, change, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [each_text(item, change, key) for item in value]
    return change(key, value) if isinstance(value, str) else value
