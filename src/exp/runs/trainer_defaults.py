"""The values of the `trainer.*` fields that a run's config leaves open. Without this file, reading them takes torch."""

import dataclasses
from collections.abc import Container
from contextlib import suppress
from typing import Any

from exp.config.flat import Settings
from exp.config.open_settings import LENGTH
from exp.config.trainer import OWNED
from exp.runs.files import DamagedFile, read_json, write_json
from exp.runs.folder import RunFolder

_FILE = "trainer_defaults.json"


def save_trainer_defaults(folder: RunFolder, arguments: Any, given: Container[str]) -> None:
    """A run has one length, which overrules the defaults of the others."""
    idle = {*OWNED, *getattr(arguments, "UNUSED", ()), *(key.removeprefix("trainer.") for key in LENGTH)}
    names = (field.name for field in dataclasses.fields(arguments) if field.init)
    values = {name: getattr(arguments, name, None) for name in names if name not in given and name not in idle}
    with suppress(OSError):  # no result depends on it
        write_json(folder.path / _FILE, {name: value for name, value in values.items() if _is_plain(value)})


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list) else isinstance(value, str | int | float | None)


def read_trainer_defaults(folder: RunFolder) -> Settings:
    """By dotted key. A run that trains nothing has none, nor has one of an earlier release."""
    with suppress(OSError, DamagedFile):
        return {f"trainer.{name}": value for name, value in read_json(folder.path / _FILE).items()}
    return {}
