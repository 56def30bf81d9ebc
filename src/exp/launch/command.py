"""The command line: check the overrides, let Hydra compose them, and run each job that it asks for."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import cast
from unittest import mock

from hydra import version

# `hydra.main` would parse the arguments itself, and refuse an option that stands between two overrides.
from hydra._internal.utils import _run_hydra, get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from exp.config.compose import CONF_DIR, register_base, register_saved, to_run_config
from exp.config.overrides import check_overrides, group_choices
from exp.config.trainer import RENAMED
from exp.errors import Exit, UserError
from exp.launch.help import help_text
from exp.launch.job import Invocation, print_error, run_job
from exp.launch.sweep import Sweep
from exp.report.results import print_run
from exp.report.terminal import new_console
from exp.runs.folder import RunFolder


class Command:
    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments = arguments
        self._sweep = Sweep()
        self._exit = Exit.DONE

    def execute(self) -> Exit:
        parser = get_args_parser()
        options = parser.parse_intermixed_args(self._arguments)
        choices = group_choices(Path(options.config_dir) if options.config_dir else None)
        if options.help:
            print(help_text(choices))
            return Exit.DONE
        sweeping = options.multirun or "hydra.mode=MULTIRUN" in options.overrides
        chosen = set() if options.shell_completion else check_overrides(options.overrides, choices, sweeping)
        try:
            self._run_hydra(parser, options, _primary_config(options, chosen))
        finally:
            sweep_exit = self._sweep.conclude()
        return self._exit or sweep_exit

    def _run_hydra(self, parser: argparse.ArgumentParser, options: argparse.Namespace, primary: str) -> None:
        version.setbase("1.3")
        register_base()
        OmegaConf.register_new_resolver("sweep_dir", self._sweep.choose_folder, replace=True)
        try:
            with mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"):  # errors come to us, not to Hydra's printer
                _run_hydra(options, parser, self._task, str(CONF_DIR), primary)
        except (HydraException, OmegaConfBaseException, YAMLError) as error:
            raise _as_user_error(error) from error

    def _task(self, composed: DictConfig) -> float | None:
        hydra = HydraConfig.get()
        as_typed = cast(list[str], OmegaConf.to_container(hydra.overrides.task, resolve=False))
        invocation = Invocation(self._arguments, as_typed, hydra.mode == RunMode.MULTIRUN)
        if invocation.in_sweep:
            return self._sweep.run(lambda: to_run_config(composed), Path(hydra.runtime.output_dir), invocation)
        self._exit = _run_alone(composed, invocation)
        return None


def _run_alone(composed: DictConfig, invocation: Invocation) -> Exit:
    try:
        folder, outcome = run_job(to_run_config(composed), invocation)
    except UserError as error:  # here, or Hydra prints a line of its own first
        print_error(f"Error: {error}")
        return Exit.BAD_INPUT
    if outcome.exit == Exit.DONE:
        print_run(new_console(), folder)
    return outcome.exit


def _primary_config(options: argparse.Namespace, chosen_groups: set[str]) -> str:
    if options.config_path is None:
        return "config"
    path = Path(options.config_path).expanduser().resolve()
    folder = RunFolder(path.parent if path.is_file() else path)
    if not folder.config_file.exists():
        raise UserError(
            f"--config-path {options.config_path} is not a run's folder. For your own files, use --config-dir."
        )
    options.config_path = options.config_name = None
    overridden = {line.partition("=")[0].lstrip("+") for line in options.overrides}
    under_older_names = [f"trainer.{new}" for old, (new, _) in RENAMED.items() if f"trainer.{old}" in overridden]
    left_open = [*folder.read_record().get("derived", []), *under_older_names]
    return register_saved(folder.read_config_values(), chosen_groups, left_open)


def _as_user_error(error: BaseException) -> UserError:
    """Ours, if Hydra wrapped one; otherwise Hydra's message without its list of search paths."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, UserError):
            return cause
        cause = cause.__cause__ or cause.__context__
    return UserError(str(error).split("\n\nConfig search path")[0].strip() or repr(error.__cause__))
