"""The files of conf/: what each choice is, and what it sets."""

import pkgutil
import re
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import Any

import yaml

from exp.config.flat import flattened
from exp.config.shipped import CONF_DIR
from tools.reference.docstrings import one_line


@dataclass(frozen=True)
class Choice:
    group: str
    name: str
    text: str

    def __str__(self) -> str:
        return f"{self.group}={self.name}"

    @property
    def description(self) -> str:
        """The comment at the top of its file."""
        header = takewhile(lambda line: line.startswith("#"), self.text.splitlines())
        return one_line(" ".join(line[1:] for line in header if not line.startswith("# @package")))

    @property
    def comments(self) -> dict[str, str]:
        """Those beside its keys."""
        return dict(re.findall(r"^ *(\w+): .* # (.*)", self.text, re.MULTILINE))

    @property
    def prefix(self) -> str:
        """Of the keys that its `_target_` takes."""
        return f"reward.{self.name}." if self.group == "reward" else f"{self.group.replace('/', '.')}."

    @property
    def own_values(self) -> dict[str, Any]:
        """By their whole keys."""
        values = {key: value for key, value in _loaded(self.text).items() if key != "defaults"}
        is_global = self.text.startswith("# @package _global_") or not self.group
        return flattened(values, "" if is_global else f"{self.group.replace('/', '.')}.")

    @property
    def values(self) -> dict[str, Any]:
        """With those of the files that it builds on."""
        return {key: value for base in self._bases for key, value in base.values.items()} | self.own_values

    @property
    def picks(self) -> dict[str, Any]:
        """The choices that it makes in other groups."""
        picks = {group: name for base in self._bases for group, name in base.picks.items()}
        for entry in (entry for entry in self._defaults if isinstance(entry, dict)):
            ((group, name),) = entry.items()
            is_absolute = group.startswith("override /") or not self.group
            picks[group.removeprefix("override /") if is_absolute else f"{self.group}/{group}"] = name
        return picks

    @property
    def target_name(self) -> str | None:
        name = self.values.get(f"{self.prefix}_target_")
        return None if name == "???" else name

    @property
    def target(self) -> Any:
        return self.target_name and pkgutil.resolve_name(self.target_name)

    @property
    def _defaults(self) -> list[Any]:
        return list(_loaded(self.text).get("defaults", []))

    @property
    def _bases(self) -> list["Choice"]:
        return [choice(self.group, n) for n in self._defaults if isinstance(n, str) and n not in ("_self_", "base")]


@cache
def _loaded(text: str) -> dict[str, Any]:
    return dict(yaml.safe_load(re.sub(r"\$\{usually:(.*?)\}", r"\1", text)))


def choice(group: str, name: str) -> Choice:
    return Choice(group, name, (CONF_DIR / group / f"{name}.yaml").read_text(encoding="utf-8"))


def choices(group: str, first: str = "") -> list[Choice]:
    """Those that `first` names, and then the rest by name."""
    names = sorted(file.stem for file in (CONF_DIR / group).glob("*.yaml"))
    return [choice(group, name) for name in dict.fromkeys([*first.split(), *names])]


ROOT = choice("", "config")
