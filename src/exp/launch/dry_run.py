"""`dry_run=true`: find now what would otherwise fail after hours in a queue."""

import json
import shutil
import subprocess

from exp.config.deepspeed import deepspeed_json
from exp.config.lacking import noting_lacks
from exp.config.once import once
from exp.config.schema import RunConfig, seconds_of
from exp.errors import UserError
from exp.launch.branching import check_branch
from exp.launch.claim import has_work_left
from exp.launch.fitting import fitted_config
from exp.launch.rehearsal import Rehearsal, missing_program, shared_rehearsal
from exp.launch.slurm import script
from exp.launch.slurm.chain import awaited_jobs
from exp.launch.slurm.submit import refusal
from exp.runs.folder import RunFolder, describe_branch
from exp.runs.terminal.console import new_console, print_labelled
from exp.runs.terminal.text import inert
from exp.training.estimates.hours import describe_time
from exp.training.estimates.needs import describe_needs, shortfalls


def dry_run(given: RunConfig) -> None:
    console = new_console()
    with noting_lacks() as lacks:
        try:
            config = fitted_config(given)
            after = awaited_jobs(config.launcher)
            rehearsal = _rehearse(config)
            count = len(_check_and_show(config, rehearsal, after))
        finally:  # an error may follow from what is lacking
            print_labelled(console, [("lacking", f"{lack.what}, which the run itself needs") for lack in lacks])
    caveat = f" But see the {'warning' if count == 1 else f'{count} warnings'} above." if count else ""
    console.print(f"The dry run passed{' without what is lacking' * bool(lacks)}. Nothing was run or written.{caveat}")
    if not rehearsal.is_repeat:
        unchecked = dict.fromkeys([*(lack.unchecked for lack in lacks), *_unchecked(config)])
        console.print(f"Not checked: {'; '.join(unchecked)}.")


def _rehearse(config: RunConfig) -> Rehearsal:
    console = new_console()
    if config.run_dir and (folder := RunFolder.at(config.run_dir)).config_file.exists():
        has_work_left(folder, config)  # raises if the stored run can't go on with this config
    elif config.branch_from:
        branch = check_branch(config)
        print_labelled(console, [("branch", describe_branch(branch))])
    print_labelled(console, [("hardware", config.hardware.describe(config.hardware.gpu or config.hardware.device))])
    return shared_rehearsal(config, "all" if config.launcher.try_rewards else "none")


def _check_and_show(config: RunConfig, rehearsal: Rehearsal, after: list[str]) -> list[str]:
    """Returns the warnings that it has shown."""
    console, launcher = new_console(), config.launcher
    job_seconds = seconds_of(launcher.time) - script.grace_seconds(launcher) if launcher.name == "slurm" else None
    time = describe_time(rehearsal.needs.work, config, job_seconds)
    console.print(rehearsal.plan, end="")
    if not rehearsal.is_repeat:
        if settings := deepspeed_json(config.hardware.deepspeed):
            print_labelled(console, [("zero", json.dumps(settings))])
        print_labelled(console, [*describe_needs(rehearsal.needs, config), *time])
    if config.launcher.name == "slurm":
        text = script.preview(config, after)
        once(("script", text), lambda: _show_script(text, config))
    if problems := shortfalls(rehearsal.needs, config):
        raise UserError("\n".join(problems))
    return [] if rehearsal.is_repeat else [*rehearsal.warnings, *(text for label, text in time if label == "warning")]


def _unchecked(config: RunConfig) -> list[str]:
    model, hardware = config.model, config.hardware
    reads_otherwise = model.model_class or model.trust_remote_code or model.kwargs
    doubts = {
        "the weights' values, and a pass through the model": True,
        "the shapes of weights that are quantized or yet to be downloaded": not reads_otherwise,
        "loading the weights with the model's own code or model.kwargs": reads_otherwise,
        "the GPUs and their kernels": hardware.device == "cuda",
        "that the processes reach each other": hardware.devices > 1,
        "starting DeepSpeed": hardware.deepspeed.is_on,
        "starting or reaching vLLM": config.trainer.get("use_vllm"),
        "the rewards, since launcher.try_rewards is off": not config.launcher.try_rewards,
        "the nodes' packages and files": config.launcher.name == "slurm",
    }
    return [doubt for doubt, applies in doubts.items() if applies]


def _show_script(text: str, config: RunConfig) -> None:
    console = new_console()
    console.print(f"\n{inert(text)}")
    print_labelled(console, [("slurm", _ask_slurm(text, config)), *missing_program(config.launcher)])


def _ask_slurm(text: str, config: RunConfig) -> str:
    if not shutil.which("sbatch"):
        return "sbatch is not on the PATH, so SLURM was not asked about this script"
    environment = script.environment(config)
    answer = subprocess.run(["sbatch", "--test-only"], input=text, capture_output=True, text=True, env=environment)
    if answer.returncode:
        raise refusal(answer.stderr, config)
    return "would accept this script"
