"""What Hydra needs to compose our configs, and the way from its result to a typed one."""

import re
from collections.abc import Collection, Sequence
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from exp.config.choices import Groups, Inherited, inherit_nothing, plain, with_choices
from exp.config.deepspeed import STAGE
from exp.config.flat import value_of
from exp.config.open_settings import AUTO
from exp.config.overrides import as_typed
from exp.config.parse import parse
from exp.config.schema import RunConfig
from exp.config.shipped import CONF_DIR, GROUPS
from exp.config.trainer import TASK_FIELDS
from exp.errors import UserError, first_line

_SECTIONS = (
    "model dataset reward env algo trainer eval checkpoint timeout export hardware launcher tracker search".split()
)

# We make the folders and keep the logs, so Hydra must do neither.
_HYDRA = {
    "run": {"dir": "."},
    "sweep": {"dir": "${sweep_dir:${run_dir},${output_root},${name},${dry_run}}", "subdir": "${hydra.job.num}"},
    "output_subdir": None,
    "job": {"name": "exp", "chdir": False},
}
# What the commands interpolate or override, and a saved config may lack
_LACKING = {"name": None, "preference": None, "accept_changes": False, "branch_from": None}
_NO_REWARD_MODEL = " It is a reward model's folder or hub id. For a classifier of cheerfulness, use reward=sentiment."
_QUIET = [{"override hydra/job_logging": "none"}, {"override hydra/hydra_logging": "none"}]


def register_base() -> None:
    """Store the config that every run starts from.

    Its sections take any key, so that `trainer.beta=0.1` needs no "+" and a misspelt key reaches our own
    checks, which know what was meant.
    """
    base = OmegaConf.create({"defaults": ["_self_", *_QUIET], "hydra": _HYDRA, **{name: {} for name in _SECTIONS}})
    for name in _SECTIONS:
        OmegaConf.set_struct(base[name], False)
    ConfigStore.instance().store(name="base", node=base)
    OmegaConf.register_new_resolver("by_scale", _by_scale, replace=True)
    OmegaConf.register_new_resolver("usually", lambda value: value, replace=True)  # the demonstration may replace it
    OmegaConf.register_new_resolver("shipped", lambda name: str(CONF_DIR / name), replace=True)


def _by_scale(quick: Any, full: Any, *, _root_: DictConfig) -> Any:
    return full if _root_.get("scale") == "full" else quick


def check_same_scale(values: dict[str, Any], overrides: Sequence[str]) -> None:
    """A saved config has its sizes written out, so another scale would change only some of them."""
    saved = values["scale"]
    for key, _, wanted in (line.lstrip("+").partition("=") for line in overrides):
        if key == "scale" and wanted != saved:
            raise UserError(
                f"scale={wanted} can't resize a saved run, which has the sizes of scale={saved} written out. "
                "Give it to the command that made the run, which is in its run.json, with a new run_dir."
            )


def drop_derived(values: dict[str, Any], derived: Collection[str]) -> None:
    """Take out of a saved config the keys that followed from other settings, so that they follow any overrides too."""
    for key in derived:
        section, _, name = key.rpartition(".")
        if isinstance(settings := value_of(values, section), dict):
            settings.pop(name, None)
    if "trainer.steps_per_generation" in derived:
        values["trainer"]["steps_per_generation"] = AUTO
    if STAGE in derived and isinstance(deepspeed := value_of(values, "hardware.deepspeed"), dict):
        deepspeed["stage"] = AUTO


def register_saved(values: dict[str, Any], chosen_groups: set[str], derived: Collection[str]) -> str:
    """Store a run's saved config as a primary config, and return its name.

    A group that is chosen anew replaces its saved section, where a merge would leave stale keys behind.
    """
    if "experiment" in chosen_groups:
        raise UserError("--config-path and experiment= each give a whole config. Use one of them.")
    drop_derived(values, derived)
    groups = [group for group in GROUPS if group in chosen_groups]
    if "hardware" in groups and "hardware/deepspeed" in groups:
        groups.remove("hardware/deepspeed")
    elif "hardware/deepspeed" in groups:
        del values["hardware"]["deepspeed"]
    if "algo" in groups:
        values["trainer"] = {name: value for name, value in values["trainer"].items() if name in TASK_FIELDS}
    kept = {
        key: escape_interpolations(value) for key, value in values.items() if key not in groups and value is not None
    }
    if "algo" in groups and "reward" not in groups:  # an algorithm may choose reward=none, which leaves the saved ones
        groups.insert(0, "reward")
    defaults = ["base", "_self_", *({group: None} for group in groups)]
    node = {**_LACKING, **kept, "defaults": defaults, "run_dir": None}
    ConfigStore.instance().store(name="saved", node=node)
    return "saved"


def compose_saved(values: dict[str, Any], overrides: Sequence[str], chosen_groups: set[str]) -> RunConfig:
    check_same_scale(values, overrides)
    register_base()
    primary = register_saved(values, chosen_groups, derived=())
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        try:
            return to_run_config(hydra.compose(primary, [*map(as_typed, overrides)]))
        except HydraException as error:
            raise UserError(first_line(error)) from None


def escape_interpolations(value: Any) -> Any:
    """Saved values are final: a "${" in one is text."""
    if isinstance(value, dict):
        return {key: escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_interpolations(item) for item in value]
    if value == "???":  # OmegaConf's mark of a missing value
        return "?${oc.select:no_such_key,'?'}?"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def to_run_config(
    composed: DictConfig, search_path: Sequence[str] = (), inherited: Inherited = inherit_nothing
) -> RunConfig:
    """Call it while Hydra is initialized."""
    try:
        chosen = OmegaConf.create(with_choices(plain(composed), Groups(search_path), inherited))
        values = OmegaConf.to_container(chosen, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        hint = _NO_REWARD_MODEL if str(error.full_key).endswith("reward.rm.path") else ""
        raise UserError(f"{error.full_key} needs a value. Add {error.full_key}=... to the command.{hint}") from None
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}") from None
    return parse(RunConfig, cast(dict[str, Any], values))
