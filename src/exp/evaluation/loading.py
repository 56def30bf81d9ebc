"""The task of a run with a mix's sources or named sets. All data is checked before a reward loads."""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

from exp.config.parts import as_run_of_set, as_run_of_source, sources_of, speaking_of
from exp.config.preferences import preference_of
from exp.config.schema import RunConfig
from exp.data.mix import routed
from exp.data.splits import ONLY_FOR_EVALUATION
from exp.errors import UserError
from exp.evaluation.mix import Mix, joined_splits
from exp.evaluation.task import Task
from exp.evaluation.task_checks import check_enough_prompts
from exp.job import Job
from exp.models.policy import PolicyLoader
from exp.rewards.combined import Reward
from exp.rewards.routed import RoutedRewards
from exp.rollout.sampler import Sampler, Speed
from exp.runs.checkpoints import latest_checkpoint
from exp.runs.folder import RunFolder


def load_with_parts(job: Job, speed: Speed, fewest_training_prompts: int = 0) -> Task:
    config = job.config
    policy = PolicyLoader(config.model, config.hardware, job.device)
    sampler = Sampler(policy.tokenizer, speed, policy.precision.compute)
    sets = {name: _read_set(job, name, policy, sampler) for name in config.eval.sets}
    _check_same_sets(job, sets)
    avoided = {f"in eval.sets.{name}": part for name, part in sets.items()}
    if sources := {name: _read_source(job, name, policy, sampler) for name in sources_of(config)}:
        avoided |= {f"held out by the source {name}": source for name, source in sources.items()}
        sources = {name: source.avoiding(avoided) for name, source in sources.items()}
        if fewest_training_prompts:
            _check_not_empty(sources)
        task: Task = _mix(job, sources, fewest_training_prompts)
    else:
        task = Task.read(job, policy, sampler).avoiding(avoided)
        check_enough_prompts(task.splits, fewest_training_prompts)
        task = task.with_rewards()
    return replace(task, sets={name: _scored_set(name, part, task) for name, part in sets.items()})


def _read_set(job: Job, name: str, policy: PolicyLoader, sampler: Sampler) -> Task:
    own = replace(job, config=as_run_of_set(job.config, name))
    with speaking_of(f"eval.sets.{name}"):
        return Task.read(own, policy, sampler, hold_out="all")


def _check_same_sets(job: Job, sets: Mapping[str, Task]) -> None:
    """Or a resumed run would report a gain between two sets of prompts."""
    folder = job.config.run_dir and RunFolder(job.config.run_dir.expanduser())
    if not (sets and folder and latest_checkpoint(folder.checkpoints)):
        return
    for name, before in folder.read_evaluation().get("before", {}).get("sets", {}).items():
        if name in sets and before["fingerprint"] != sets[name].splits.fingerprint:
            raise UserError(
                f"The rows of eval.sets.{name} have changed since this run began. "
                "Restore them to continue it, or give another run_dir."
            )


def _scored_set(name: str, part: Task, task: Task) -> Task:
    """A reward with the run's own settings is the run's own object, so a reward model is loaded once."""
    configs, own = task.job.config.reward, part.job.config.reward
    with speaking_of(f"eval.sets.{name}"):
        shared = {r.name: r for r in task.rewards.each if own.get(r.name) == configs[r.name]}
        return part.with_rewards(shared, prefix=f"{name}.")


def _read_source(job: Job, name: str, policy: PolicyLoader, sampler: Sampler) -> Task:
    sources, column = sources_of(job.config), job.config.dataset.arguments["by"]
    shared = {n: s.values or [n] for n, s in sources.items() if s.arguments.get("path") == _shared_file(job.config)}
    pick = None
    if column and name in shared:
        known = [value for values in shared.values() for value in values]
        if twice := next((value for value in shared[name] if known.count(value) > 1), None):
            raise UserError(f"Two of dataset.sources take the rows whose {column} is {twice}. Correct their `values`.")
        pick = partial(routed, column=column, own=shared[name], known=known)
    own = replace(job, config=as_run_of_source(job.config, sources[name]))
    with speaking_of(f"dataset.sources.{name}"):
        return Task.read(own, policy, sampler, pick=pick)


def _shared_file(config: RunConfig) -> str | None:
    return config.dataset.arguments["path"]


def _check_not_empty(sources: Mapping[str, Task]) -> None:
    for name, source in sources.items():
        if source.splits.is_only_held_out:
            raise UserError(f"dataset.sources.{name}: {ONLY_FOR_EVALUATION}")
        if not len(source.splits.train):
            raise UserError(f"dataset.sources.{name} has {source.splits.describe()}. Add prompts, or remove it.")


def _mix(job: Job, sources: Mapping[str, Task], fewest_training_prompts: int) -> Mix:
    splits = joined_splits({name: source.splits for name, source in sources.items()})
    check_enough_prompts(splits, fewest_training_prompts)
    loaded: dict[str, Reward] = {}
    scored = {}
    for name, source in sources.items():
        with speaking_of(f"dataset.sources.{name}"):
            scored[name] = source.with_rewards(loaded)
        loaded |= {reward.name: reward for reward in scored[name].rewards.each}
    routes = {name: list(source.job.config.reward) for name, source in sources.items()}
    rewards = RoutedRewards([loaded[name] for name in job.config.reward], routes)
    first = next(iter(scored.values()))
    own: dict[str, Any] = {
        "job": job,
        "splits": splits,
        "rewards": rewards.preferring(preference_of(job.config) or {}),
        "eval_sampling": replace(first.eval_sampling, max_new_tokens=job.config.eval.max_new_tokens or 0),
    }
    return Mix(**{field.name: getattr(first, field.name) for field in fields(Task)} | own, sources=scored)
