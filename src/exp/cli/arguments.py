"""Every subcommand and its arguments. They are declared here so that `--help` and Tab import none of the commands."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from exp.errors import UserError


class Subcommand(NamedTuple):
    function: str  # that runs it, as MODULE:NAME in `exp.cli`. `exp run` is a module of its own.
    summary: str
    arguments: dict[str, dict[str, Any]]  # what argparse's `add_argument` is given for each
    takes_run_arguments: bool = False  # all other words are those of `python -m exp.run`


_RUN = {"type": Path, "metavar": "RUN", "help": "a run's or a sweep's folder"}
_FOLDERS = {"type": Path, "nargs": "*", "metavar": "FOLDER", "default": [Path("outputs")], "help": "default: outputs"}
_NUMBER = {"type": int, "metavar": "N"}
_FILE = {"type": Path, "metavar": "FILE"}
_SWITCH = {"action": "store_true"}
_TRUST = {**_SWITCH, "help": "run the code that someone else's folder names"}
_OVERRIDES = {"nargs": "*", "metavar": "KEY=VALUE", "help": "such as trainer.max_steps=200 or launcher.time=8:00:00"}

SUBCOMMANDS = {
    "run": Subcommand("", "start a run or a sweep; the same as python -m exp.run", {}, takes_run_arguments=True),
    "ls": Subcommand(
        "ls:main",
        "list runs, with their status, scores, errors and warnings",
        {
            "folders": _FOLDERS,
            "--sort": {"metavar": "KEY", "help": "by score, a metric or a setting; the largest number comes first"},
            "--reverse": {**_SWITCH, "help": "turn the order round"},
            "--where": {
                "action": "append",
                "default": [],
                "metavar": "CONDITION",
                "help": "such as status=failed, 'score>0.5' or warnings~loop (contains); may be repeated",
            },
            "--json": {**_SWITCH, "help": "print a row for each run, with the settings that differ"},
        },
    ),
    "resume": Subcommand(
        "resume:resume", "go on from the last checkpoint", {"run": _RUN, "overrides": _OVERRIDES, "--trust": _TRUST}
    ),
    "branch": Subcommand(
        "resume:branch",
        "go on from a checkpoint as a new run; takes the arguments of exp run",
        {"run": {**_RUN, "metavar": "RUN_OR_CHECKPOINT", "help": "a run's folder stands for its latest checkpoint"}},
        takes_run_arguments=True,
    ),
    "cancel": Subcommand(
        "cancel:main", "save, and stop", {"run": _RUN, "--now": {**_SWITCH, "help": "don't wait for a save"}}
    ),
    "clean": Subcommand(
        "clean:main",
        "delete finished runs' checkpoints and former models",
        {"folders": _FOLDERS, "--yes": {**_SWITCH, "help": "don't ask"}},
    ),
    "fetch": Subcommand(
        "rehearse:fetch",
        "download what a run needs; takes the arguments of python -m exp.run",
        {},
        takes_run_arguments=True,
    ),
    "audit": Subcommand(
        "rehearse:audit",
        "try the rewards against cheap tricks; takes a run's folder, the arguments of python -m exp.run, or both",
        {
            "--prompts": {**_NUMBER, "default": 32, "help": "default: 32, of each source in a mix"},
            "--samples": {**_NUMBER, "help": "replies to each; default: a group in training"},
            "--json": {**_FILE, "help": "also write all figures and replies"},
            "--trust": _TRUST,
        },
        takes_run_arguments=True,
    ),
    "generate": Subcommand(
        "generate:main",
        "answer prompts with a run's model",
        {
            "run": {**_RUN, "help": "a finished run's folder"},
            "prompt": {"nargs": "?", "metavar": "PROMPT"},
            "--file": {**_FILE, "help": "prompts, as dataset=file reads them; the answers are JSONL"},
            "--max-new-tokens": {**_NUMBER, "help": "default: as in training, or 256"},
            "--temperature": {"type": float, "default": 0.0, "metavar": "T", "help": "default: 0, which is greedy"},
            "--seed": {"type": int, "default": 0},
            "--preference": {"metavar": "A,B", "help": "each reward's share, for algo=ric; default: equal"},
            "--source": {"metavar": "NAME", "help": "prompt as for this source of dataset=mix"},
            "--trust": _TRUST,
        },
    ),
    "report": Subcommand(
        "report:main",
        "rank and compare runs, in tables and an HTML page",
        {
            "runs": {**_RUN, "nargs": "+", "help": "a run's folder, or one that holds runs"},
            "--baseline": {**_RUN, "help": "to compare with; default: the first"},
            "--output": {**_FILE, "default": Path("report.html"), "help": "default: report.html"},
            "--csv": {**_FILE, "help": "also write the table"},
            "--json": {**_FILE, "help": "also write all figures"},
            "--reference": {"metavar": "NAME=X,NAME=Y", "help": "the point that hypervolume is measured from"},
        },
    ),
    "samples": Subcommand(
        "samples:main",
        "read a run's best and worst rollouts, or one prompt's group",
        {
            "run": {**_RUN, "help": "a run's folder"},
            "--step": {"metavar": "N|N-M|all", "help": "default: the last, or all with --search or --prompt"},
            "--source": {"metavar": "NAME", "help": "only this source of a mix"},
            "--reward": {"metavar": "NAME", "help": "rank by this reward; default: the total"},
            "--search": {"metavar": "TEXT", "help": "only samples whose prompt or reply has this exact text"},
            "--best": {**_NUMBER, "help": "default: 3 of the best and 3 of the worst"},
            "--worst": _NUMBER,
            "--group": {**_NUMBER, "help": "show this group of the step side by side"},
            "--prompt": {**_NUMBER, "metavar": "ID", "help": "show this prompt's latest group side by side"},
            "--full": {**_SWITCH, "help": "don't shorten long texts"},
            "--json": {**_SWITCH, "help": "print the chosen rows as JSONL"},
        },
    ),
    "track": Subcommand(
        "track:main",
        "send a tracker the steps that it lacks",
        {
            "run": {**_RUN, "help": "a run's folder"},
            "--to": {"choices": ["wandb", "mlflow", "trackio"], "help": "default: the run's own tracker"},
            "--trust": _TRUST,
        },
    ),
    "completion": Subcommand(
        "completion:main", 'complete commands, choices and keys in bash or zsh: eval "$(exp completion)"', {}
    ),
    "import": Subcommand(
        "importing.command:main",
        "print the experiment for an EasyDistill or TRL config",
        {"file": _FILE, "--algo": {"help": "which algorithm or stage, where the file doesn't say"}},
    ),
}


def parse_arguments(words: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The subcommand's name, and the keyword arguments of its function."""
    name, rest = _overview().parse_args(words[:1]).command, list(words[1:])
    if name == "run":  # whose options, --help too, are Hydra's
        return name, {"arguments": rest}
    if name == "completion" and rest[:1] == ["--"]:  # the shell adds words
        return name, {}
    subcommand = SUBCOMMANDS[name]
    parser = argparse.ArgumentParser(f"exp {name}", description=subcommand.summary)
    for argument, settings in subcommand.arguments.items():
        parser.add_argument(argument, **settings)
    # Only the second takes arguments on both sides of an option, but it drops a leading "--".
    options, unknown = parser.parse_known_args(rest) if "--" in rest else parser.parse_known_intermixed_args(rest)
    if subcommand.takes_run_arguments:
        options.arguments = unknown
    elif name == "generate" and options.prompt is None and len(unknown) == 1 and not unknown[0].startswith("--"):
        options.prompt = unknown[0]  # such as -5+3
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return name, vars(options)


def _overview() -> argparse.ArgumentParser:
    """For the first word alone, since argparse can't mix a subparser's options with its other arguments."""
    parser = argparse.ArgumentParser("exp", description="Start runs, and look after them. For settings: exp run --help")
    names = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, subcommand in SUBCOMMANDS.items():
        names.add_parser(name, help=subcommand.summary)
    return parser


def check_output_file(option: str, file: Path, *suffixes: str) -> None:
    if file.suffix.lower() not in suffixes or not file.parent.is_dir() or file.is_dir():
        raise UserError(f"{option} {file}: give a {suffixes[0]} file in a folder that exists.")
