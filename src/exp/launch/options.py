"""Hydra's command line as `python -m exp.run` takes it: its options, its `--help`, and its launchers and sweepers."""

import argparse
import logging
import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import hydra
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.sweeper import Sweeper
from hydra.types import RunMode
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from exp.config.limits import MOST_JOBS
from exp.config.overrides import as_typed
from exp.config.shipped import GROUPS
from exp.errors import UserError
from exp.patching import replaced

HYDRA_ERRORS = (HydraException, OmegaConfBaseException, YAMLError)  # what a bad override or file raises

# Long names, with their short ones.
_SWITCHES = {
    "help": ["-h"],
    "hydra-help": [],
    "resolve": [],
    "run": ["-r"],
    "multirun": ["-m"],
    "shell-completion": ["-sc"],
}
_WITH_A_VALUE = {
    "cfg": ["-c"],
    "package": ["-p"],
    "config-path": ["-cp"],
    "config-name": ["-cn"],
    "config-dir": ["-cd"],
}
_EXAMPLES = """\
Examples:
  python -m exp.run                                    a first run, on whatever this machine has
  python -m exp.run dataset=file dataset.path=sums.csv
  python -m exp.run reward=custom reward.custom.function=my_module.fn
  python -m exp.run experiment=ppo_small               PPO, sized for a laptop
  python -m exp.run model=qwen3_4b dataset=gsm8k hardware=8xa100    torchrun, 8 processes, sharded as needed
  python -m exp.run dataset=gsm8k hardware=8xa100 launcher=slurm launcher.partition=gpu
  python -m exp.run -m trainer.learning_rate=1e-5,1e-4 seed=1,2,3
  python -m exp.run -m search=halving trainer.learning_rate=1e-5,3e-5,1e-4,3e-4    stop the losers early
  python -m exp.run -m 'reward=[sentiment,relevance]' preference=0,0.5,1
  python -m exp.run algo=eval model.path=outputs/RUN

Common settings:
  scale=quick     a short trial. By default, sizes follow the data, the model and the hardware.
  model.path      a hub id, or a model, adapter or run folder
  trainer.NAME    any argument of the algorithm's trainer: max_steps, learning_rate, ...
  eval.every      also evaluate every N steps
  run_dir         the run's folder; the same command with the same run_dir resumes
  dry_run=true    check data, rewards, memory and the sbatch script, and run nothing

Options:
  -m                  sweep over comma-separated values
  --cfg job           print the composed config, and run nothing
  --config-dir DIR    add your own files to the groups
  --config-path RUN   start from an earlier run's config
  --trust             run the code and checkpoints of someone else's folder
  --hydra-help        Hydra's other options

To list, read, compare, resume, branch or cancel runs, audit a reward, or import an old config: exp --help"""
_NO_BEST_TRIAL = ("No trials are completed yet", "Record does not exist")  # Optuna's words, in memory and in a database
_NO_RESULT = "has no held-out reward"


def parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    """They are Hydra's, read by us first since Hydra refuses one that stands between two overrides."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("overrides", nargs="*")
    for name, short in _SWITCHES.items():
        parser.add_argument(f"--{name}", *short, action="store_true")
    for name, short in _WITH_A_VALUE.items():
        parser.add_argument(f"--{name}", *short)
    parser.add_argument("--trust", action="store_true")
    parser.add_argument("--info", "-i", nargs="?", const="all")
    parser.add_argument("--version", action="version", version=f"Hydra {hydra.__version__}")
    parser.add_argument("--experimental-rerun", help=argparse.SUPPRESS)  # not passed on: it would skip our checks
    return parser.parse_intermixed_args(arguments)


def is_sweep(options: argparse.Namespace) -> bool:
    return options.multirun or "hydra.mode=MULTIRUN" in options.overrides


def hydra_arguments(options: argparse.Namespace) -> list[str]:
    """The same command, with the options first."""
    given = {name.replace("_", "-"): value for name, value in vars(options).items()}
    switches = [f"--{name}" for name in _SWITCHES if given[name]]
    values = [f"--{name}={given[name]}" for name in (*_WITH_A_VALUE, "info") if given[name] is not None]
    return [*switches, *values, *map(as_typed, options.overrides)]


def hydra_message(error: BaseException) -> str:
    """Without its list of search paths."""
    return str(error).split("\n\nConfig search path")[0].strip() or repr(error.__cause__)


def help_text(choices: dict[str, list[str]]) -> str:
    groups = [
        textwrap.fill(", ".join(names), 100, initial_indent=f"  {group:<20}", subsequent_indent=" " * 22)
        for group, names in choices.items()
    ]
    usage = "RL post-training of language models.\n\nUsage: python -m exp.run [-m] [GROUP=CHOICE ...] [KEY=VALUE ...]"
    return "\n".join([usage, "\nGroups:", *groups, "", _EXAMPLES])


def check_plugins(hydra: HydraConf, launcher: str | None, search: str | None = None) -> None:
    """Refuse the ways of combining them with ours that would go silently wrong."""
    choices = hydra.runtime.choices
    if search and hydra.mode != RunMode.MULTIRUN:
        raise UserError(f"search={search} chooses among the jobs of a sweep. Add -m, and the values to choose from.")
    if search and (theirs := next((g for g in ("hydra/launcher", "hydra/sweeper") if choices[g] != "basic"), None)):
        raise UserError(f"search={search} starts and picks the jobs itself. Remove {theirs}={choices[theirs]}.")
    if choices["hydra/launcher"] != "basic":
        theirs = f"hydra/launcher={choices['hydra/launcher']}"
        if hydra.mode != RunMode.MULTIRUN:
            raise UserError(f"Without -m, Hydra ignores {theirs} and runs here. Add -m, or use launcher=slurm.")
        if launcher == "slurm":
            raise UserError(f"{theirs} and launcher=slurm would each submit the job. Use one of them.")
        if max(hydra.launcher.get("nodes", 1), hydra.launcher.get("tasks_per_node", 1)) > 1:
            raise UserError(
                f"{theirs} must start one task, which starts the ranks. For more nodes, use launcher=slurm."
            )
    if launcher == "slurm" and choices["hydra/sweeper"] != "basic":
        raise UserError(
            f"hydra/sweeper={choices['hydra/sweeper']} needs each job's result, and launcher=slurm only submits. "
            "Use hydra/launcher=submitit_slurm."
        )


@contextmanager
def adapted_sweepers() -> Iterator[None]:
    """Have Hydra's sweepers refuse a huge sweep, start a large one soon, and go on past a failure."""
    basic: Any = next(found for found in Plugins.instance().discover(Sweeper) if found.__name__ == "BasicSweeper")
    split, validate = basic.split_arguments, Sweeper.validate_batch_is_legal

    def split_within_limit(overrides: list[Override], max_batch_size: int | None) -> Any:
        _check_job_count(overrides)
        return split(overrides, max_batch_size)

    def validate_one_of_each_form(sweeper: Sweeper, batch: Sequence[Sequence[str]]) -> None:
        validate(sweeper, list({tuple(map(_form, job)): job for job in batch}.values()))

    try:
        with (
            replaced(basic, "split_arguments", staticmethod(split_within_limit)),
            replaced(Sweeper, "validate_batch_is_legal", validate_one_of_each_form),
        ):
            yield
    except ValueError as error:
        if not str(error).startswith(_NO_BEST_TRIAL):  # then each job has said why it has no result
            raise


def no_result(job: str) -> float | str:
    """What a job without a held-out reward returns to the sweeper.

    Optuna's plugin crashes on NaN, and could choose any number as the best. What is no number, it counts as a failure.
    """
    is_optuna = HydraConfig.initialized() and "optuna" in HydraConfig.get().sweeper["_target_"].lower()
    if not is_optuna:
        return math.nan
    for name in [name for name in logging.root.manager.loggerDict if name.startswith("hydra_plugins.")]:
        logging.getLogger(name).addFilter(_is_news)
    return f"job {job} {_NO_RESULT}"


def _is_news(record: logging.LogRecord) -> bool:
    """The job has said why it failed, and Optuna's plugin would add that its "return value must be float-castable"."""
    return _NO_RESULT not in record.getMessage()


def _check_job_count(overrides: Sequence[Override]) -> None:
    """Count the jobs before Hydra lists them. Of two overrides of one key, it heeds the last."""
    last = {override.get_key_element(): override for override in overrides}
    swept = {key: override for key, override in last.items() if override.is_discrete_sweep()}
    counts = (sum(1 for _ in islice(override.sweep_iterator(), MOST_JOBS + 1)) for override in swept.values())
    if math.prod(counts) > MOST_JOBS:
        raise UserError(
            f"The sweep over {', '.join(swept)} is over the limit of {MOST_JOBS:,} jobs. Give fewer values, or divide "
            "it among several commands."
        )


def _form(override: str) -> str:
    """All of an override that decides whether Hydra can compose it, which a setting's plain value does not."""
    key, _, value = override.partition("=")
    name = key.lstrip("+").partition("@")[0]
    is_setting = name not in GROUPS and not name.startswith(("hydra", "~"))
    is_plain = value.lower() not in ("null", "???") and not set(value) & set("${[")
    return key if is_setting and is_plain else override
