"""A mix's sources and the named sets each make a choice from the group `dataset`. Here its settings are filled in."""

from collections.abc import Sequence
from typing import Any

import hydra
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from exp.config.components import INSTRUCTIONS
from exp.config.parts import MIX
from exp.config.shipped import CONF_DIR
from exp.config.suggest import did_you_mean
from exp.errors import UserError

Settings = dict[str, Any]


def fill_in_choices(composed: DictConfig, search_path: Sequence[str]) -> None:
    """`search_path` holds the overrides that tell Hydra of the user's own files, unless it knows of them."""
    groups = _Groups(search_path)
    dataset, evaluation = (_raw(composed, name) for name in ("dataset", "eval"))
    with read_write(composed), open_dict(composed):
        if dataset.get("_target_") == INSTRUCTIONS:
            composed.dataset = groups.with_prompts(dataset, "dataset")
        for name, given in _named(dataset.get("sources") if dataset.get("_target_") == MIX else None):
            shared = {"dataset": "file", "path": "${dataset.path}"} if dataset.get("path") else {"dataset": name}
            choice = shared if "dataset" not in given and "_target_" not in given else {}
            composed.dataset.sources[name] = groups.dataset({**choice, **given}, f"dataset.sources.{name}")
        for name, given in _named(evaluation.get("sets")):
            composed.eval.sets[name] = groups.named_set(name, given, _raw(composed, "reward"))


def _raw(composed: DictConfig, section: str) -> Settings:
    node = composed.get(section)
    return _plain(node) if isinstance(node, DictConfig) else {}


def _plain(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=False)


def _named(parts: Any) -> list[tuple[str, Settings]]:
    """Whatever has another shape is left to the schema's message."""
    items = parts.items() if isinstance(parts, dict) else ()
    return [(name, given or {}) for name, given in items if isinstance(given or {}, dict)]


def _merged(*layers: Settings) -> Settings:
    return dict(_plain(OmegaConf.merge(*layers)))


class _Groups:
    def __init__(self, search_path: Sequence[str]) -> None:
        self._search_path = list(search_path)

    def dataset(self, given: Settings, where: str) -> Settings:
        if not given.get("dataset"):
            return given
        if "_target_" not in given:
            given = _merged(self._required("dataset", given["dataset"], f"{where}.dataset"), given)
        elif (self._read("dataset", given["dataset"]) or given)["_target_"] != given["_target_"]:
            raise UserError(f"{where}.dataset={given['dataset']} isn't the choice whose settings it has. Give it anew.")
        return self.with_prompts(given, where) if given["_target_"] == INSTRUCTIONS else given

    def with_prompts(self, given: Settings, where: str) -> Settings:
        """`dataset=instructions`, with the settings of the choice that gives its prompts beside its own."""
        choice = given.get("prompts") or ("file" if given.get("path") else "complaints")
        if not (isinstance(choice, str) and choice.replace("-", "_").isidentifier()):
            raise UserError(f"{where}.prompts names a choice of dataset, such as hh. For a file, set {where}.path.")
        if "loader" in given:
            if (self._read("dataset", choice) or given["loader"])["_target_"] != given["loader"].get("_target_"):
                raise UserError(f"{where}.prompts={choice} isn't the choice whose settings it has. Give {where} anew.")
            return given
        settings = self._required("dataset", choice, f"{where}.prompts")
        if settings["_target_"] in (MIX, INSTRUCTIONS):
            raise UserError(f"{where}.prompts can't be {choice}. Make dataset=instructions a source of a mix instead.")
        return _merged(settings, given, {"prompts": choice, "loader": {"_target_": settings["_target_"]}})

    def named_set(self, name: str, given: Settings, rewards: Settings) -> Settings:
        if "_target_" not in given:
            choice = given.get("dataset", name)
            given = _merged(self._read("eval_set", choice) or {}, {"dataset": choice, **given})
        names = given["rewards"] if isinstance(given.get("rewards"), list) else []
        own = given["reward"] if isinstance(given.get("reward"), dict) else {}
        own = {reward: settings for reward, settings in own.items() if not names or reward in names}
        for reward in (n for n in names if n not in rewards and "_target_" not in (own.get(n) or {})):
            choice = self._required("reward", reward, f"eval.sets.{name}.rewards")[reward]
            own[reward] = _merged(choice, own.get(reward) or {})
        return self.dataset({**given, "reward": own}, f"eval.sets.{name}")

    def _required(self, group: str, choice: str, setting: str) -> Settings:
        if (settings := self._read(group, choice)) is None:
            known = sorted(file.stem for file in (CONF_DIR / group).glob("*.yaml"))
            raise UserError(
                f"{setting}: there is no {group}={choice}.{did_you_mean(str(choice), known)}\n"
                f"Choices: {', '.join(known)}"
            )
        return settings

    def _read(self, group: str, choice: str) -> Settings | None:
        try:
            return dict(_plain(hydra.compose(f"{group}/{choice}", self._search_path))[group])
        except MissingConfigException:
            return None
