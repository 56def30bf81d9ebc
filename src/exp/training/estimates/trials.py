"""What a rehearsal tries without weights: the first training prompt through every reward, and building the trainer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator
from transformers import Trainer, TrainerState, get_scheduler

from exp.config.lacking import lacks_files
from exp.config.once import once
from exp.config.parts import working_on
from exp.config.schema import RunConfig
from exp.data.records import reply_to
from exp.data.rows import Record
from exp.data.splits import Splits, check_same_rows
from exp.environments.collector import Draw
from exp.errors import UserCodeError, UserError, first_line
from exp.job import Job, Trial
from exp.models.stand_in_tokenizer import is_stand_in
from exp.patching import replaced
from exp.rewards.combined import Rewards
from exp.rewards.reward import Reward
from exp.rollout.record import Rollout
from exp.rollout.settings import Stopper
from exp.runs.checkpoints import latest_checkpoint
from exp.runs.folder import RunFolder
from exp.tasks.part import Part
from exp.tasks.task import Task
from exp.training.arguments import try_arguments

_MADE_UP_REPLY = "I am sorry to hear that."
_LARGEST_JUDGE = 2e9  # parameters. A dry run, often on a login node, would load it in float32.


def check_same_data(config: RunConfig, splits: Splits) -> None:
    """If the run is to resume, refuse changed rows now, as it would once it had loaded its model."""
    if config.run_dir and (start := latest_checkpoint(RunFolder(config.run_dir.expanduser()).checkpoints)):
        check_same_rows(start.data, splits.whole_fingerprint)


def show_sample(task: Task, trial: Trial) -> None:
    """For each part: what the models will read, and what each reward gives a made-up reply."""
    for key, part in task.parts.items():
        with working_on(key):
            _show_part(part, trial)


def _show_part(part: Part, trial: Trial) -> None:
    tokenizer, stopper = part.policy.tokenizer, Stopper(part.policy.tokenizer, part.eval_sampling)
    reply_ids = [*tokenizer.encode(_MADE_UP_REPLY, add_special_tokens=False), min(part.eval_sampling.end_ids)]
    collector = part.collector if trial != "none" else replace(part.collector, config=None)
    draw = Draw((part.splits.train or part.splits.held_out)[0], 0, 0)
    with _as_bad_input(part):
        (record,), (rollout,) = collector.collect(
            [draw], lambda requests, _=None: [stopper.finish(r, reply_ids) for r in requests]
        )
        if (failure := rollout.episode and rollout.episode.failure) and not rollout.calls:
            raise UserCodeError(f"the episode failed: {failure}")
    read = tokenizer.decode(rollout.prompt_ids)
    whose = f"{part.settings.name}: " if part.settings.name else ""
    reads = "might read" if is_stand_in(tokenizer) else "reads"
    lines = [("sample", f"{whose}the policy {reads} {read!r}, and suppose it says {rollout.text!r}")]
    if rollout.calls:  # an agent may well fail on a reply that is made up
        outcome = f"fails: {failure}" if failure else f"answers {rollout.text!r}"
        lines = [("sample", f"{whose}the policy reads {read!r}, and suppose it says {_MADE_UP_REPLY!r}")]
        lines.append(("warning" if failure else "", f"after {len(rollout.calls)} such calls, the agent {outcome}"))
    if not all(rollout.own_tokens):
        lines.append(("", f"the episode then runs {tokenizer.decode(rollout.completion_ids)!r}"))
    config = part.job.config
    rows = config.trainer.get("num_generations", 1)  # some rewards compare the replies of a group
    tried = repr((part.settings.reward, config.timeout, part.settings.dataset, record, rollout, rows, trial))
    part.job.say([*lines, *once(("rewards", tried), lambda: _try_rewards(part, trial, record, rollout, rows))])


def _try_rewards(part: Part, trial: Trial, record: Record, rollout: Rollout, rows: int) -> list[tuple[str, str]]:
    lines = []
    for reward in _rewards_to_try(part, trial):
        if read := reward.function.reads(record, reply_to(record["prompt"], rollout.text), rollout.prompt_text):
            lines.append(("", f"{reward.name} reads {read!r}"))
        if trial == "all" and (reason := _why_not_loaded(reward)):
            lines.append(("", f"{reward.name} {reason}"))
        if reward.is_stand_in or trial == "none":
            continue
        with _as_bad_input(part):
            first, *_ = Rewards([reward]).score_rows([record] * rows, [rollout] * rows, trainer_state=TrainerState())
        score = first["rewards"][reward.name]
        lines.append(("", f"{reward.name} gives {score and round(score, 6)}"))
        lines += _judges_answer(reward.name, first.get("extra", {}))
    return lines


def _judges_answer(name: str, extra: dict[str, str]) -> list[tuple[str, str]]:
    reasoning, problem = (extra.get(f"rewards/{name}/{part}") for part in ("reasoning", "problem"))
    lines = [("", f"{name} says {reasoning!r}")] if reasoning else []
    return [*lines, ("warning", f"reward.{name} left the sample unscored: {problem}")] if problem else lines


def _why_not_loaded(reward: Reward) -> str | None:
    function = reward.function
    if not (source := function.source):
        return None
    if source.base.is_folder_without_weights or lacks_files(source.named.path, source.base.path):
        return "can't be tried without all of its files"
    is_large = function.writes_text and function.model.num_parameters() > _LARGEST_JUDGE
    return "is too large to try on this machine's CPU" if is_large else None


@contextmanager
def _as_bad_input(part: Part) -> Iterator[None]:
    try:
        yield
    except UserCodeError as error:
        message = f"On the first training row, {error}"
        if part.job.config.launcher.name == "slurm":
            message += "\nIf it can work only on a compute node, set launcher.try_rewards=false."
        raise UserError(message) from error


def _rewards_to_try(part: Part, trial: Trial) -> list[Reward]:
    if trial != "all":
        return part.rewards.each
    config, columns = part.job.config, part.splits.train.column_names
    untried = {reward.name: reward for reward in part.rewards.each if _why_not_loaded(reward)}
    return Rewards.load(part.settings.reward, columns, torch.device("cpu"), config.timeout.reward, untried).each


def try_trainer(job: Job, argument_class: type, build: Callable[[Any], Any], **more: Any) -> None:
    """Object to what the libraries would. `build` makes the trainer from its arguments."""
    unplaced = type(argument_class.__name__, (argument_class,), {"place_model_on_device": False})  # it has no weights
    arguments = try_arguments(unplaced, job.config, output_dir=str(job.folder.checkpoints), **more)
    if getattr(arguments, "use_vllm", False):
        arguments.use_vllm = False  # it would start an engine, or wait for a server
    try:
        with replaced(Accelerator, "prepare_model", lambda _, model, *__, **___: model):
            trainer = build(arguments)
    except (ValueError, ImportError, NotImplementedError, RuntimeError) as error:
        if "meta tensor" in str(error):
            job.note("the trainer was not checked, since building it takes the weights")
            return
        raise UserError(f"trainer: {first_line(error)}") from error
    _try_optimizer(arguments, trainer.model)
    try_schedule(arguments)


def _try_optimizer(arguments: Any, model: torch.nn.Module) -> None:
    try:
        Trainer.get_optimizer_cls_and_kwargs(arguments, model)
    except (ValueError, ImportError) as error:
        raise UserError(f"trainer.optim={arguments.optim.value}: {first_line(error)}") from error


def try_schedule(arguments: Any) -> None:
    stand_in = torch.optim.SGD([torch.zeros(1)], arguments.learning_rate)
    try:
        get_scheduler(arguments.lr_scheduler_type, stand_in, 0, 100_000_000, arguments.lr_scheduler_kwargs)
    except (ValueError, TypeError) as error:
        kind = arguments.lr_scheduler_type.value
        raise UserError(f"trainer.lr_scheduler_kwargs doesn't suit {kind}: {first_line(error)}") from error
