"""The config groups that come with `exp`."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout has it at the top.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"
GROUPS = tuple("model dataset reward env algo hardware hardware/deepspeed launcher tracker search experiment".split())


@cache
def shipped_targets() -> frozenset[str]:
    texts = (file.read_text(encoding="utf-8") for file in CONF_DIR.rglob("*.yaml"))
    return frozenset(target for text in texts for target in re.findall(r"^ *_target_: ([\w.]+)", text, re.MULTILINE))


@cache
def _datasets() -> dict[str, dict[str, Any]]:
    return {file.stem: yaml.safe_load(file.read_bytes()) for file in sorted(CONF_DIR.glob("dataset/*.yaml"))}


def is_users_prompt(system_prompt: Any) -> bool:
    """As opposed to one that belongs to a named dataset, and would not suit other data."""
    return bool(system_prompt) and all(values.get("system_prompt") != system_prompt for values in _datasets().values())


def dataset_choice(settings: Mapping[str, Any]) -> str | None:
    """The `dataset=` that a run's flattened settings come from. Choices that share a loader differ in their path."""
    files = _datasets()
    names = [name for name, values in files.items() if values.get("_target_") == settings.get("dataset._target_")]
    if len(names) > 1:
        names = [name for name in names if files[name].get("path") == settings.get("dataset.path")]
    return names[0] if names else None
