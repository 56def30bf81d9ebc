"""`exp.train`: what `python -m exp.run` does, with a result or an exception in place of an exit status."""

import argparse
import copy
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.conf import HydraConf
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf, open_dict

from exp.api.process import fresh_accelerate, restoring_global_state
from exp.api.run import Run, load
from exp.config.compose import register_base, to_run_config
from exp.config.credentials import hide_in_override
from exp.config.deepspeed import with_file_read
from exp.config.open_settings import AUTO
from exp.config.overrides import as_typed, check_overrides, group_choices, overridden_keys
from exp.config.schema import RunConfig
from exp.config.shipped import CONF_DIR
from exp.errors import Exit, RunFailed, RunInterrupted, UserError
from exp.launch.dry_run import dry_run
from exp.launch.hardware import declared_machine, resolve_hardware, under_torchrun
from exp.launch.job import Invocation, run_job
from exp.launch.options import HYDRA_ERRORS, check_plugins, hydra_message
from exp.launch.slurm.submit import after_queueing, submit_alone
from exp.launch.stored_runs import inherited_settings, with_earlier_defaults
from exp.patching import replaced
from exp.rewards.function import registering
from exp.runs.checkpoints import saved_step
from exp.runs.folder import RunFolder
from exp.runs.outcome import Outcome
from exp.runs.terminal.console import new_console
from exp.runs.terminal.results import print_run
from exp.runs.terminal.text import override
from exp.worker.process import exit_as_error

Function = Callable[..., Any]
Functions = Function | Sequence[Function] | Mapping[str, Function]

_TRAINING = threading.Lock()
_SWEEP = {"-m", "--multirun", "hydra.mode=MULTIRUN"}


def train(*overrides: str, reward: Functions | None = None) -> Run | None:
    """Make the run that `python -m exp.run` would with these overrides. A dry run makes none, and returns None.

    `reward` is a function with TRL's signature, a list of them, or a dict of them by name.
    Raises `UserError` on bad input, and `RunFailed` or `RunInterrupted` if the run doesn't finish.
    """
    if under_torchrun():
        raise UserError("exp.train starts the ranks itself. Run the script with python, and set hardware.processes.")
    functions = {} if reward is None else _by_name(reward)
    arguments = [argument for argument in overrides if argument != "--trust"]
    lines, config_dir = split_arguments(arguments)
    config = compose(lines, config_dir, functions, "--trust" in overrides)
    with _one_at_a_time(), restoring_global_state(), fresh_accelerate(), registering(functions):
        arguments, lines = [*map(hide_in_override, arguments)], [*map(hide_in_override, lines)]
        invocation = Invocation(
            arguments, lines, from_python=True, functions=list(functions), trust="--trust" in overrides
        )
        config = with_earlier_defaults(config, lines, invocation.trust)
        if functions:
            _check_one_process(config)
        if config.dry_run:
            with exit_as_error():
                dry_run(config)
            return None
        return _submit(config, invocation) if config.launcher.name == "slurm" else _run_here(config, invocation)


def _run_here(config: RunConfig, invocation: Invocation) -> Run:
    folder, outcome = run_job(config, invocation)
    _raise_unless_done(folder, outcome)
    print_run(new_console(), folder)
    return Run(folder.path)


def _submit(config: RunConfig, invocation: Invocation) -> Run:
    if not (queued := submit_alone(config, invocation)):  # it is already finished
        return load(str(config.run_dir))
    (folder,) = queued
    ending = after_queueing(queued, folder)
    _raise_unless_done(folder, Outcome(ending, folder.read_record().error or f"See {folder}/logs/slurm/"))
    return Run(folder.path)


def _raise_unless_done(folder: RunFolder, outcome: Outcome) -> None:
    if outcome.exit == Exit.BAD_INPUT:
        raise UserError(outcome.message)
    if outcome.exit == Exit.FAILED:
        raise RunFailed(f"{folder} failed: {outcome.message}", folder.path)
    if outcome.exit == Exit.INTERRUPTED:
        advice = f"To go on from step {saved_step(folder)}, repeat the call with {override('run_dir', str(folder))!r}."
        raise RunInterrupted(f"{folder} was interrupted. {advice}", folder.path)


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    if not _TRAINING.acquire(blocking=False):
        raise UserError("exp.train is already running in this process. Wait for it, or use another process.")
    try:
        yield
    finally:
        _TRAINING.release()


def _by_name(reward: Functions) -> dict[str, Function]:
    if isinstance(reward, Mapping):
        functions = dict(reward)
    else:
        functions = {}
        listed: Sequence[Any] = reward if isinstance(reward, list | tuple) else [reward]
        for function in listed:
            functions[_free_name(function, functions)] = function
    if not functions or not all(map(callable, functions.values())):
        raise UserError(
            f"reward={reward!r:.60}: give a function, or a list or a dict of them. "
            "A built-in reward is chosen by an override, as in exp.train('reward=length')."
        )
    for name in functions:
        if not (isinstance(name, str) and name.isidentifier()):
            raise UserError(f"reward={{{name!r}: ...}}: name a reward with letters, digits and underscores.")
    return functions


def _free_name(function: Any, taken: Mapping[str, Function]) -> str:
    named = function.func if isinstance(function, partial) else function
    name = getattr(named, "__name__", type(named).__name__)
    stem = name if name.isidentifier() else "function"  # a lambda
    candidates = [stem, *(f"{stem}_{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)


def _check_one_process(config: RunConfig) -> None:
    if config.launcher.name == "slurm":
        obstacle, fix = "launcher=slurm", "launcher=local"
    elif with_file_read(config.hardware.deepspeed).is_on:
        obstacle, fix = "DeepSpeed", "hardware/deepspeed=none"
    elif (processes := resolve_hardware(config.hardware, declared_machine(config.hardware)).devices) > 1:
        obstacle, fix = f"hardware with {processes} processes", "hardware.processes=1"
        fix += " hardware.samplers=0" if config.hardware.samplers else ""
    else:
        return
    raise UserError(
        f"A function given as reward= exists only in this process, and {obstacle} trains in others. Set {fix}, "
        "or put the function in a module and pass 'reward=custom', 'reward.custom.function=my_module.fn'."
    )


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], Path | None]:
    """The overrides, and the folder of `--config-dir`."""
    for argument in arguments:
        if not isinstance(argument, str):
            raise UserError(f"exp.train takes each override as a string, such as 'seed=1', and got {argument!r:.60}.")
    if _SWEEP.intersection(arguments):
        raise UserError("exp.train makes one run. For a sweep, call it in a loop, or use python -m exp.run -m.")
    parser = argparse.ArgumentParser("exp.train", add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    try:
        options, overrides = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(f"exp.train: {error}.") from None
    if option := next((line for line in overrides if line.startswith("-")), None):
        raise UserError(f"exp.train takes overrides and --config-dir. For {option}, use python -m exp.run.")
    return overrides, options.config_dir


def compose(overrides: Sequence[str], config_dir: Path | None, functions: Collection[str], trust: bool) -> RunConfig:
    """`functions` names the rewards that were given as Python functions."""
    search_path = [f"hydra.searchpath=[{_quoted(config_dir)}]"] if config_dir else []
    try:
        with _own_hydra():
            chosen = check_overrides(overrides, group_choices(config_dir), sweep=False)
            composed = hydra.compose("config", [*map(as_typed, overrides), *search_path], return_hydra_config=True)
            HydraConfig.instance().set_config(composed)  # for ${hydra:...}
            settings, composed = cast(HydraConf, composed.hydra), copy.deepcopy(composed)
            with open_dict(composed):
                del composed["hydra"]
                if functions:
                    _add_functions(composed, functions, overrides, "reward" in chosen)
            config = to_run_config(composed, search_path, partial(inherited_settings, trust=trust))
            check_plugins(settings, config.launcher.name)
    except HYDRA_ERRORS as error:
        raise UserError(hydra_message(error)) from error
    return config


def _quoted(folder: Path) -> str:
    return override("", f"file://{folder.resolve()}").removeprefix("=")


def _add_functions(composed: DictConfig, names: Collection[str], overrides: Sequence[str], keep_all: bool) -> None:
    """The other rewards stay only if the overrides ask for them, by `reward=` or by one of their settings."""
    named = {key.split(".")[1] for key in overridden_keys(overrides) if key.startswith("reward.")}
    rewards = cast(dict, OmegaConf.to_container(composed.reward))
    kept = {name: settings for name, settings in rewards.items() if keep_all or name in named}
    if "rm" in named and rewards.get(AUTO):  # which brings the rest of its settings
        kept[AUTO] = True
    for name in names:
        settings = kept.pop(name, {})
        if not isinstance(settings, dict):
            raise UserError(f"reward.{name} holds several settings. Set one of them, as in reward.{name}.weight=2.")
        if "_target_" in settings:
            raise UserError(f"Two rewards are named {name}. Rename the function, as in reward={{'my_{name}': fn}}.")
        kept[name] = {"_target_": "exp.rewards.function.from_python", **settings, "name": name}
    composed.reward = kept


@contextmanager
def _own_hydra() -> Iterator[None]:
    Plugins.instance()  # they store their configs once, and must do so in the store that lasts
    store, version = ConfigStore.instance(), VersionBase.instance()
    with (
        replaced(GlobalHydra.instance(), "hydra", None),
        replaced(HydraConfig.instance(), "cfg", None),
        replaced(store, "repo", dict(store.repo)),
        replaced(version, "version_base", version.version_base),
    ):
        register_base()
        hydra.initialize_config_dir(str(CONF_DIR), job_name="exp", version_base="1.3")
        yield
