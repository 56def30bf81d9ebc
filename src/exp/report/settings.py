"""The settings in which runs differ, with every run's value. One that a run left open has its default."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from exp.config.credentials import mask
from exp.config.flat import Settings, flattened
from exp.config.roles import Role
from exp.config.schema import roles_of
from exp.config.shipped import dataset_choice
from exp.report.overview import DAMAGE
from exp.runs.folder import RunFolder
from exp.runs.migration import comparable, value_before_added
from exp.runs.trainer_defaults import read_trainer_defaults

DEFAULT = "default"  # in place of one that the folder doesn't tell
_LEADING = ("algo._target_", "preference")


@dataclass(frozen=True)
class RunSettings:
    folder: RunFolder
    saved: Settings  # by dotted key. Empty for a sweep's job that was refused, or a damaged run.

    @classmethod
    def of(cls, folder: RunFolder, config: Settings) -> "RunSettings":
        saved = flattened(config)
        if branch := folder.read_record().branch:
            saved["branch"] = f"{Path(branch.trunk).name}@{branch.step}"
        return cls(folder, saved)

    @classmethod
    def read(cls, folder: RunFolder) -> "RunSettings":
        try:
            return cls.of(folder, folder.read_config_values())
        except DAMAGE:
            return cls(folder, {})

    @cached_property
    def trainer_defaults(self) -> Settings:
        return read_trainer_defaults(self.folder)

    @cached_property
    def rewards(self) -> list[str]:
        return list(dict.fromkeys(key.split(".")[1] for key in self.saved if key.startswith("reward.")))

    @cached_property
    def sections(self) -> set[str]:
        return {section for key in self.saved for section in _sections_above(key)}

    def owners(self, key: str) -> tuple[Any, ...]:
        """The callables that take this key. Between runs with the same owners, it means the same."""
        sections = ["algo"] if key.startswith("trainer.") else _sections_above(key)
        has_reward = not key.startswith("reward.") or key.split(".")[1] in self.rewards
        return has_reward, *(self.saved.get(f"{section}._target_") for section in sections)

    def has_room_for(self, key: str) -> bool:
        """Not `model.lora.r` where `model.lora` is null, nor `model.lora` where that is a section."""
        return key not in self.sections and not any(section in self.saved for section in _sections_above(key))

    def overridden(self, keys: Sequence[str]) -> Settings:
        """What its command gave for these keys, which is all that is known of a job that was refused."""
        with suppress(OSError, ValueError):
            given = (line.lstrip("+").partition("=") for line in self.folder.read_record().overrides)
            return dict(mask({key: _as_value(text) for key, _, text in given if key in keys}))
        return {}


class SettingsTable:
    """Of several runs, under the names that would be typed. Runs don't differ by a setting with the `ignored` role."""

    def __init__(self, runs: Sequence[RunSettings], ignored: Role = Role.PER_FOLDER) -> None:
        self._runs = [run for run in runs if run.saved]
        self._owners: dict[str, set[tuple[Any, ...]]] = {}
        known = {key: value for run in self._runs for key, value in run.saved.items()}
        keys = [key for key in known if ignored not in roles_of(key, known)]
        self._filled = {run.folder: self._with_defaults(run, keys) for run in self._runs}
        differing = (key for key in keys if self._differs(key))
        self._keys = sorted(differing, key=lambda key: key not in _LEADING)
        self._lists_rewards = len({tuple(run.rewards) for run in self._runs}) > 1

    def differing(self, run: RunSettings) -> Settings:
        if not run.saved:
            return run.overridden([key.removesuffix("._target_") for key in self._keys])
        filled = self._filled[run.folder]
        own = _as_typed(run, {key: filled[key] for key in self._keys if key in filled})
        return {"reward": run.rewards, **own} if self._lists_rewards else own

    def lookup(self, run: RunSettings, name: str) -> Settings:
        """The run's setting of that name, whether or not the runs differ in it. Empty if it has none."""
        if not run.saved:
            return run.overridden([name])
        return {"reward": run.rewards} | _as_typed(run, self._with_defaults(run, [name, f"{name}._target_"]))

    def _with_defaults(self, run: RunSettings, keys: Iterable[str]) -> Settings:
        values = {}
        for key in keys:
            if key in run.saved:
                values[key] = run.saved[key]
            elif key.startswith("trainer.") and run.trainer_defaults:
                values |= {key: run.trainer_defaults[key]} if key in run.trainer_defaults else {}
            elif run.owners(key) in self._owners_of(key) and run.has_room_for(key) and key != "branch":
                values[key] = value_before_added(key, DEFAULT)
        return values

    def _owners_of(self, key: str) -> set[tuple[Any, ...]]:
        if key not in self._owners:
            self._owners[key] = {run.owners(key) for run in self._runs if key in run.saved}
        return self._owners[key]

    def _differs(self, key: str) -> bool:
        """A key that only some runs have counts where no other says as much, as `algo` does of its own keys."""
        having = [run for run in self._runs if key in self._filled[run.folder]]
        values = [self._filled[run.folder][key] for run in having]
        if len(set(map(_comparable_form, values))) > 1:
            return key != "dataset.read_as_version"
        if len(having) == len(self._runs) or not comparable({key: values[0]}):
            return False
        if key.startswith("reward."):  # the list of rewards says all that a weight of 1 would
            return key.endswith(".weight") and values[0] != 1
        if key.endswith("._target_"):  # such as an environment's, or a named set's
            return True
        owners = {run.owners(key) for run in having}
        lacking = [run for run in self._runs if key not in self._filled[run.folder] and run.owners(key) in owners]
        return any(values[0] is not None or key in run.sections for run in lacking)


def _as_typed(run: RunSettings, settings: Settings) -> Settings:
    """`algo=GRPO` and `dataset=gsm8k`, in place of import paths."""
    typed = {key.removesuffix("._target_"): _short(value) for key, value in settings.items()}
    if "dataset._target_" in settings:
        typed["dataset"] = dataset_choice(run.saved) or typed["dataset"]
    return typed


def _short(value: Any) -> Any:
    return value.rpartition(".")[2] if isinstance(value, str) and re.fullmatch(r"exp(\.\w+){2,}", value) else value


def _sections_above(key: str) -> list[str]:
    return [key[:place] for place, character in enumerate(key) if character == "."]


def _comparable_form(value: Any) -> Any:
    """1 equals 1.0, and a default that isn't known may well be null."""
    return None if value == DEFAULT else repr(value) if isinstance(value, list | dict) else value


def _as_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def format_setting(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(format_setting, value))}]"
    if isinstance(value, str):
        return value
    return f"{value:g}" if isinstance(value, float) else json.dumps(value, default=str)


def describe_settings(settings: Settings) -> str:
    return " ".join(f"{key}={format_setting(value)}" for key, value in settings.items())
