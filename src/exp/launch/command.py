"""The command line: check the overrides, let Hydra compose them, and run each job that it asks for."""

import argparse
import os
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from exp.config.choices import Inherited, inherit_nothing
from exp.config.compose import check_same_scale, register_base, register_saved, to_run_config
from exp.config.credentials import hide_in_override, mask
from exp.config.flat import flattened, is_under
from exp.config.lacking import noting_lacks
from exp.config.open_settings import AUTO, filled
from exp.config.overrides import check_overrides, group_choices, overridden_keys, swept_keys
from exp.config.schema import SAMPLING_FIELDS, RunConfig
from exp.config.shipped import CONF_DIR
from exp.config.trainer import renamed_keys
from exp.errors import Exit, UserError
from exp.launch.dry_run import dry_run
from exp.launch.job import Invocation, run_job
from exp.launch.options import (
    HYDRA_ERRORS,
    adapted_sweepers,
    check_plugins,
    help_text,
    hydra_arguments,
    hydra_message,
    is_sweep,
    parse_options,
)
from exp.launch.search.rounds import SearchJob
from exp.launch.slurm.submit import after_queueing, submit_alone
from exp.launch.stored_runs import inherited_settings, with_earlier_defaults
from exp.launch.sweep import Sweep
from exp.patching import environment, replaced
from exp.runs.files import write_atomically
from exp.runs.folder import RunFolder
from exp.runs.terminal.console import new_console
from exp.runs.terminal.results import print_run
from exp.runs.terminal.text import print_error
from exp.runs.trust import check_code


class Command:
    """One `python -m exp.run ...`, which may be a single run, a sweep or a search."""

    def __init__(self, arguments: Sequence[str], instead_of_running: Callable[[RunConfig], None] = dry_run) -> None:
        """`instead_of_running` is what `dry_run=true` does with each job."""
        self._arguments, self._instead_of_running = arguments, instead_of_running
        self._recorded = [hide_in_override(argument) for argument in arguments if argument != "--trust"]
        self._sweep = Sweep(self._recorded, instead_of_running)
        self._searched: list[SearchJob] = []
        self._exit = Exit.DONE

    def execute(self) -> Exit:
        options = parse_options(self._arguments)
        choices = group_choices(Path(options.config_dir) if options.config_dir else None)
        if options.help:
            print(help_text(choices))
            return Exit.DONE
        chosen = set() if options.shell_completion else check_overrides(options.overrides, choices, is_sweep(options))
        has_saved_data = options.config_path is not None and "dataset" not in chosen  # with all of its settings
        inherited: Inherited = inherit_nothing if has_saved_data else partial(inherited_settings, trust=options.trust)
        try:
            self._hand_to_hydra(options, _primary_config(options, chosen), inherited)
        except BaseException:
            self._sweep.submission.close()
            self._sweep.conclude()
            raise
        if self._searched:
            return self._search()
        return self._exit or self._sweep.conclude(all_started=True)

    def _search(self) -> Exit:
        from exp.launch.search.halving import Halving  # imports SciPy

        job = self._searched[0]
        if not job.config.dry_run:
            search = Halving(job.folder.path.parent, self._searched)
            self._sweep.accept()
            return search.run()
        try:
            with noting_lacks():  # which each job's dry run has shown
                Halving(job.folder.path.parent, self._searched).describe()
        finally:
            status = self._sweep.conclude()
        return status

    def _hand_to_hydra(self, options: argparse.Namespace, primary: str, inherited: Inherited) -> None:
        as_typed = sys.argv

        @hydra.main(str(CONF_DIR), primary, version_base="1.3")
        def main(composed: DictConfig) -> float | str | None:
            with replaced(sys, "argv", as_typed):
                return self._run_composed(composed, options, inherited)

        register_base()
        OmegaConf.register_new_resolver("sweep_dir", self._sweep.choose_folder, replace=True)
        try:
            with (
                environment({**os.environ, "HYDRA_FULL_ERROR": "1"}),  # errors come to us, not to Hydra's printer
                replaced(sys, "argv", [sys.argv[0], *hydra_arguments(options)]),
                adapted_sweepers(),
            ):
                main()
        except HYDRA_ERRORS as error:
            raise _as_user_error(error) from error

    def _run_composed(
        self, composed: DictConfig, options: argparse.Namespace, inherited: Inherited
    ) -> float | str | None:
        """Hydra calls this for each job. In a sweep, it returns the job's score to the sweeper."""
        settings, trust, swept = HydraConfig.get(), options.trust, swept_keys(options.overrides)
        as_typed = cast(list[str], OmegaConf.to_container(settings.overrides.task, resolve=False))
        invocation = Invocation(
            self._recorded, [*map(hide_in_override, as_typed)], settings.mode == RunMode.MULTIRUN, trust=trust
        )

        def make_config() -> RunConfig:
            config = to_run_config(composed, inherited=inherited)
            check_plugins(settings, config.launcher.name, config.search.name)
            if invocation.in_sweep:
                config = config.model_copy(update={"run_dir": Path(settings.runtime.output_dir)})
            for name in (name for name in SAMPLING_FIELDS if f"trainer.{name}" in swept):
                config = filled(
                    config, f"eval.{name}", getattr(config.eval, name), "the same for all jobs of the sweep"
                )
            return with_earlier_defaults(config, invocation.overrides, trust)

        if invocation.in_sweep:
            _mask_hydras_record(Path(settings.sweep.dir))
            path = Path(settings.runtime.output_dir)
            if composed.search.get("name"):  # which must know all jobs before it starts one
                config = make_config()
                self._searched.append(SearchJob(RunFolder(path), config, invocation))
                if not config.dry_run:
                    return None
            return self._sweep.run(make_config, path, invocation)
        try:
            self._exit = run_alone(make_config(), invocation, self._instead_of_running)
        except UserError as error:  # here, or Hydra prints a line of its own first
            print_error(f"Error: {error}")
            self._exit = Exit.BAD_INPUT
        return None


def run_alone(
    config: RunConfig, invocation: Invocation, instead_of_running: Callable[[RunConfig], None] = dry_run
) -> Exit:
    if config.dry_run:
        instead_of_running(config)
        return Exit.DONE
    if config.launcher.name == "slurm":
        queued = submit_alone(config, invocation)
        return after_queueing(queued, *queued) if queued else Exit.DONE
    folder, outcome = run_job(config, invocation)
    if outcome.exit == Exit.DONE:
        print_run(new_console(), folder)
    return outcome.exit


def _primary_config(options: argparse.Namespace, chosen_groups: set[str]) -> str:
    """The name of the config that Hydra starts from: `conf/config.yaml`, or with --config-path a run's saved one."""
    if options.config_path is None:
        return "config"
    path = Path(options.config_path).expanduser().resolve()
    folder = RunFolder(path.parent if path.is_file() else path)
    if not folder.config_file.exists():
        raise UserError(
            f"--config-path {options.config_path} is not a run's folder. For your own files, use --config-dir."
        )
    options.config_path = options.config_name = None
    overridden = overridden_keys(options.overrides)
    replaced_keys = tuple(key for key in overridden if key in chosen_groups or "." in key)
    left_open = [*folder.read_record().derived, *renamed_keys(overridden)]
    if not options.trust:
        saved = flattened(folder.read_saved_config())
        check_code(folder, {key: value for key, value in saved.items() if not is_under(key, replaced_keys)})
    values = folder.read_settings(unneeded=replaced_keys)
    check_same_scale(values, options.overrides)
    if "dataset" in chosen_groups:
        left_open += _reopen_task(values, folder.read_record().origins)
    return register_saved(values, chosen_groups, left_open)


def _reopen_task(values: dict[str, Any], origins: Collection[str]) -> list[str]:
    """The rewards and sizes that came with a run's data don't carry over to other data."""
    if values["reward"] and all(f"reward.{name}" in origins for name in values["reward"]):
        values["reward"] = {AUTO: True}
    values["scale"] = AUTO if "scale" in origins else values["scale"]
    return [key for key in origins if key.startswith(("trainer.", "eval."))]


def _mask_hydras_record(sweep: Path) -> None:
    """Its sweeper saves the config and the overrides as they were typed."""
    if (file := sweep / "multirun.yaml").exists():
        values = yaml.safe_load(file.read_bytes())
        if mask(values) != values:
            write_atomically(file, yaml.safe_dump(mask(values), sort_keys=False, allow_unicode=True))


def _as_user_error(error: BaseException) -> UserError:
    """Ours, if Hydra wrapped one; otherwise Hydra's own message."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, UserError):
            return cause
        cause = cause.__cause__ or cause.__context__
    return UserError(hydra_message(error))
