"""Whether a task's rows, rewards and environment fit together. All of it is checked before the policy loads."""

import itertools
from collections.abc import Iterator, Mapping

from exp.config.limits import MOST_IN_AN_EVALUATION, preferences_in_grid
from exp.config.parts import PartSettings, about_part, data_key
from exp.config.scale import samples_per_prompt
from exp.config.schema import DatasetConfig, RunConfig
from exp.data.parsing.cells import column_of, value_at
from exp.data.rows import Record
from exp.data.splits import ONLY_FOR_EVALUATION, Splits, check_same_rows
from exp.environments.collector import RolloutCollector
from exp.errors import UserError
from exp.progress import made_progress
from exp.rewards.combined import Rewards
from exp.runs.checkpoints import latest_checkpoint
from exp.runs.folder import RunFolder
from exp.tasks.task import Task


def check_enough_prompts(task: Task, fewest: int) -> None:
    """Refuse data that can't fill one batch of training."""
    for key, part in task.training_parts.items() if fewest else ():
        if part.splits.is_only_held_out:
            raise UserError(about_part(key, ONLY_FOR_EVALUATION))
        if key and not len(part.splits.train):
            raise UserError(f"{key} has {part.splits.describe()}. Add prompts, or remove it.")
    if len(task.splits.train) < fewest:
        raise UserError(
            f"A batch takes {fewest} prompts, but the dataset has {task.splits.describe()}. "
            "Add prompts, lower dataset.eval_size, or lower trainer.gradient_accumulation_steps or "
            "trainer.per_device_train_batch_size."
        )


def check_evaluation_size(config: RunConfig, part: PartSettings, prompts: int) -> None:
    """An evaluation holds all of its replies at once."""
    samples, preferences = samples_per_prompt(part.eval), 1 if part.key else preferences_in_grid(config)
    if (size := prompts * samples * preferences) > MOST_IN_AN_EVALUATION:
        samples_key = f"{part.key}.samples" if part.is_set else "eval.samples"
        grid = f" x {preferences:,} preferences in eval.grid" if preferences > 1 else ""
        raise UserError(
            f"An evaluation of {size:,} replies ({prompts:,} prompts x {samples_key}={samples}{grid}) is over the "
            f"limit of {MOST_IN_AN_EVALUATION:,}. Lower {samples_key} or {data_key()}.eval_size."
        )


def check_same_sets(task: Task) -> None:
    """Refuse changed named sets, or a resumed run would report a gain between two sets of prompts."""
    run_dir, sets = task.job.config.run_dir, task.sets
    folder = run_dir and RunFolder(run_dir.expanduser())
    if not (sets and folder and latest_checkpoint(folder.checkpoints)):
        return
    for name, before in folder.read_evaluation().get("before", {}).get("sets", {}).items():
        if name in sets:
            check_same_rows(before["fingerprint"], sets[name].splits.fingerprint, f"The rows of eval.sets.{name}")


def check_rows(dataset: DatasetConfig, splits: Splits, rewards: Rewards) -> tuple[Splits, tuple[str, ...]]:
    """Let the rewards refuse rows that they couldn't score. Returns the rest, and each reward's first warning."""
    functions = [reward.function for reward in rewards.each]
    if splits.curriculum and len(splits.train) and not any(function.checks_answers for function in functions):
        raise UserError(f"{data_key()}.curriculum follows the accuracy, which no reward measures. Add reward=accuracy.")
    warnings: dict[int, str] = {}
    refused: dict[int, str] = {}
    for function in functions:
        function.follow(dataset.rules)
        for row, record in _rows_of(splits) if function.checks_rows else ():
            try:
                if warning := function.check_row(record):
                    warnings.setdefault(id(function), warning)
            except UserError as error:
                refused.setdefault(row, f"{splits.places[row]}: {error}")
                if not dataset.skip_bad_rows:
                    raise UserError(
                        f"{refused[row]}\nTo leave out such rows, set {data_key()}.skip_bad_rows=true."
                    ) from None
            made_progress()
    return _without(splits, refused) if refused else splits, tuple(warnings.values())


def _rows_of(splits: Splits) -> Iterator[tuple[int, Record]]:
    yield from zip(map(int, splits.train_rows), splits.train, strict=True)
    yield from zip(map(int, splits.held_out_rows), splits.held_out, strict=True)


def _without(splits: Splits, refused: Mapping[int, str]) -> Splits:
    first = min(refused)
    kept = splits.without_rows(list(refused), f"a reward can't score them, the first at {splits.places[first]}")
    if (splits.train and not kept.train) or len(kept.held_out) < min(2, len(splits.held_out)):
        raise UserError(f"{refused[first]}\nToo few rows are left without those like it: {kept.describe()}.")
    return kept


def check_bounds(part: PartSettings, rewards: Rewards) -> None:
    """A stopped run of an earlier release keeps even a bound that it can't meet."""
    for reward in () if part.dataset.rules.allows_impossible_bounds else rewards.each:
        within, is_scaled_later = reward.range, part.reward[reward.name].normalize == "measured"
        if not reward.bound or within.is_open or is_scaled_later:
            continue
        if reward.bound.verdict(within.low, within.high) == "missed":
            raise UserError(
                f"reward.{reward.name} scores from {within.low:g} to {within.high:g}, so its mean can never be "
                f"{reward.bound.describe()}. Move the bound into that range."
            )


def check_paths(splits: Splits, rewards: Rewards) -> None:
    """A misspelt field inside a column would otherwise be None in every row."""
    for reward in rewards.each:
        for path in reward.function.columns:
            is_inside = column_of(path, splits.train.column_names) not in (None, path)
            records = itertools.chain(splits.train, splits.held_out)
            if is_inside and not any(_has_value(record, path) for record in records):
                raise UserError(f"reward.{reward.name} takes {path!r}, which no row has. Correct the path.")


def _has_value(record: Record, path: str) -> bool:
    made_progress()
    return value_at(record, path) is not None


def check_episode_reward(collector: RolloutCollector, rewards: Rewards) -> None:
    names = [reward.name for reward in rewards.each if reward.function.is_paid_by_environment]
    if collector.agent and not collector.agent.agent.command:  # what a function returns shows only when it runs
        return
    if names and not collector.gives_rewards:
        raise UserError(
            f"reward.{names[0]} needs an environment that pays, such as env=guess. Choose one, or another reward."
        )
    if collector.gives_rewards and not names:
        listed = ", ".join(reward.name for reward in rewards.each)
        raise UserError(
            f"What the environment pays is not among the rewards ({listed}). Set reward=env, or list "
            "it with the others; reward.env.weight=0 only logs it."
        )
