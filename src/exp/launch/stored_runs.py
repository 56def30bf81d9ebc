"""The settings that a command takes from stored runs.

A run in `run_dir` goes on with the rules and defaults that it began with, although today's would make another run.
The run that trained `model.path` passes on its prompting, and with no data named, its task.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from exp.config.compose import drop_derived, escape_interpolations
from exp.config.flat import value_of
from exp.config.open_settings import is_open, overruled
from exp.config.overrides import overridden_keys
from exp.config.parse import parse
from exp.config.roles import Role, fields_with
from exp.config.rules import Rules
from exp.config.run_paths import SWEEP_FILE, is_run
from exp.config.schema import EvalConfig, RewardConfig, RunConfig
from exp.config.shipped import is_users_prompt
from exp.config.trainer import TASK_FIELDS, renamed_keys
from exp.data.chat.prompting import saved_template
from exp.launch.branching import trunk_of
from exp.runs.continuity import has_begun
from exp.runs.folder import RunFolder
from exp.runs.lineage import run_that_trained
from exp.runs.migration import with_new_names
from exp.runs.trust import check_code, check_own

_OF_THE_ATTEMPT = fields_with(RunConfig, Role.PER_ATTEMPT)
SHARED_BY_ROWS = "every row has it, so the exported model will"
_TASK = ("dataset", *fields_with(RunConfig, Role.EVALUATION))
# `eval.measure` only picks a step of training, and `eval.grid` says which preferences are scored.
_EVALUATION = (*(name for name in fields_with(EvalConfig, Role.EVALUATION) if name != "measure"), "grid")


def with_rules_as_begun(config: RunConfig) -> RunConfig:
    """A run keeps its rules, and so do its branches and the other jobs of its sweep."""
    origin = trunk_of(config.branch_from) if config.branch_from else None
    if (earlier := _earlier_run(config)) and (has_begun(earlier) or (earlier.path.parent / SWEEP_FILE).exists()):
        origin = earlier
    return config.model_copy(update={"dataset": config.dataset.with_rules(origin.read_rules() if origin else Rules())})


def with_earlier_defaults(config: RunConfig, overrides: Sequence[str], trust: bool) -> RunConfig:
    """The saved settings of the run in `run_dir`, but for those that `overrides` give otherwise than its own did."""
    config = with_new_names(config) if _stored_runs(config) else config
    if not (run := _earlier_run(config, overrides)) or "experiment" in (changed := _changed_keys(run, overrides)):
        return config
    if not trust:
        check_own(run.path)
    values, today = run.read_settings(unneeded=changed), config.model_dump(mode="json")
    drop_derived(values, run.read_record().derived)
    for key in sorted(changed):
        _take(key.replace("/", ".").split("."), today, values)
    return parse(RunConfig, values).model_copy(update={name: getattr(config, name) for name in _OF_THE_ATTEMPT})


def begun_run(config: RunConfig) -> RunFolder | None:
    """The run that this config goes on with: the one in `run_dir`, or the trunk of a new branch."""
    folder = config.run_dir and RunFolder.at(config.run_dir)
    if folder and folder.config_file.exists() and has_begun(folder):
        return folder
    return trunk_of(config.branch_from) if config.branch_from else None


def hardware_as_begun(config: RunConfig) -> dict[str, Any]:
    """The saved `hardware` of the run that this config goes on with, or of another job of its sweep."""
    siblings = (run for run in _stored_runs(config) if (run.path.parent / SWEEP_FILE).exists())
    run = begun_run(config) or next(siblings, None)
    return dict(run.read_saved_config()["hardware"]) if run else {}


def with_sizes_as_begun(config: RunConfig, run: RunFolder) -> RunConfig:
    """Other data, hardware or rules must not resize a run that is under way."""
    saved = run.read_saved_config()
    for key, origin in run.read_record().origins.items():
        config = _with_saved_setting(config, saved, key, origin)
    return config


def _with_saved_setting(config: RunConfig, saved: dict[str, Any], key: str, origin: str) -> RunConfig:
    """`key` was left open when the run began. What the user has set since then stands."""
    value, (section, _, name) = value_of(saved, key), key.rpartition(".")
    if section == "reward":
        is_missing = config.reward_is_open and name not in config.reward
        return overruled(config, key, RewardConfig.model_validate(value), origin) if is_missing else config
    if section and value_of(config, section) is None:  # such as a named set that has been removed
        return config
    if section.startswith("eval.sets.") and name == "rewards" and is_open(config, key):
        config = overruled(config, f"{section}.reward", value_of(saved, f"{section}.reward"), "")
    if value is not None and (is_open(config, key) or value_of(config, key) == value):
        return overruled(config, key, value, origin)
    return config


def _stored_runs(config: RunConfig) -> list[RunFolder]:
    """The run in `run_dir`, or for a job that has yet to begin, the other jobs of its sweep."""
    if not config.run_dir:
        return []
    path = config.run_dir.expanduser().resolve()
    is_new_job = not RunFolder(path).config_file.exists() and (path.parent / SWEEP_FILE).exists()
    runs = [RunFolder(each) for each in (sorted(path.parent.iterdir()) if is_new_job else [path]) if is_run(each)]
    return [run for run in runs if run.config_file.exists()]


def _earlier_run(config: RunConfig, overrides: Sequence[str] = ()) -> RunFolder | None:
    """The stored run whose command is the nearest to this one, if it keeps other defaults than today's."""
    runs = _stored_runs(config)
    if not (runs and runs[0].read_rules().keeps_saved_defaults):
        return None
    return min(runs, key=lambda run: len(_changed_keys(run, overrides)))


def _changed_keys(run: RunFolder, overrides: Sequence[str]) -> set[str]:
    keys = {key.lstrip("~") for key in overridden_keys([*{*overrides} ^ {*run.read_record().overrides}])}
    keys.update(renamed_keys(keys))
    return {key for key in keys if not key.startswith("hydra") and key not in _OF_THE_ATTEMPT}


def _take(path: list[str], source: Any, target: dict[str, Any]) -> None:
    name, *rest = path
    if not isinstance(source, dict) or name not in source:
        target.pop(name, None)
    elif rest and isinstance(target.get(name), dict):
        _take(rest, source[name], target[name])
    else:
        target[name] = source[name]


def inherited_settings(model: Any, names_data: bool, trust: bool = False) -> dict[str, Any]:
    path = Path(model).expanduser() if isinstance(model, str) else None
    run = path and run_that_trained(str(path.resolve()))
    if not (run and run.config_file.exists()):
        return {}
    return dict(escape_interpolations(_prompting(run) if names_data else _task(run, trust)))


def _prompting(run: RunFolder) -> dict[str, Any]:
    """A chat template needs no passing on, since it is saved with the tokenizer."""
    saved = run.read_config_values()
    dataset = {name: saved["dataset"][name] for name in ("system_prompt", "system_role")}
    came_with_data = run.read_record().origins.get("dataset.system_prompt") not in (None, SHARED_BY_ROWS)
    dataset = dataset if is_users_prompt(dataset["system_prompt"]) and not came_with_data else {}
    if (template := saved_template(run.final_model)) and "messages" not in template.read_text(encoding="utf-8"):
        dataset["template"] = str(template)
    return {"dataset": dataset, "trainer": _chosen(saved["trainer"], ["chat_template_kwargs"])}


def _task(run: RunFolder, trust: bool) -> dict[str, Any]:
    saved = run.read_saved_config()
    if not trust:
        check_code(run, _chosen(saved, [*_TASK, "secrets"]) | {"eval": _chosen(saved["eval"], ["sets"])})
    values = run.read_settings(unneeded=[name for name in saved if name not in (*_TASK, "eval", "trainer")])
    drop_derived(values, [key for key in run.read_record().derived if key.endswith(".eval_size")])
    if template := saved_template(run.final_model):  # the original may be gone
        values["dataset"]["template"] = str(template)
    evaluation, trainer = _chosen(values["eval"], _EVALUATION), _chosen(values["trainer"], TASK_FIELDS)
    return _chosen(values, _TASK) | {"eval": evaluation, "trainer": trainer}


def _chosen(section: dict[str, Any], names: Any) -> dict[str, Any]:
    return {name: section[name] for name in names if section.get(name) is not None}
