"""Evaluation over a grid of preferences, for the methods that can serve any of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from transformers import PreTrainedModel, TrainerState

from exp.config.measures import Preference, even, grid_of, objectives, preference_of
from exp.config.schema import RunConfig
from exp.data.chat.prompting import Steering, with_scores, with_words
from exp.errors import UserError
from exp.runs.files import Row
from exp.tasks.journal import in_pieces
from exp.tasks.scores import Evaluation
from exp.tasks.task import Task

PreferenceSampler = Callable[[Preference], list[Row]]


def main_preference(task: Task) -> Preference:
    """The preference at which `before` and `after` are measured."""
    return preference_of(task.job.config) or even(objectives(task.job.config))


def sample_at(
    task: Task, model: PreTrainedModel, preference: Preference, steering: Steering | None = None
) -> list[Row]:
    """The held-out prompts' replies and scores. Every preference gets the same random draws."""
    desired = {}
    if steering:
        targets = [round(target, 1) for target in steering.targets(preference)]
        task, desired = asking_for(task, steering, targets), {"desired": steering.rewards(targets)}
    part = replace(task.dataset, rewards=task.rewards.with_preference(preference))
    rows = part.sample_and_score(model, task.splits.held_out, task.splits.held_out_ids, TrainerState())
    return [{"preference": preference, **row, **desired} for row in rows]


def asking_for(task: Task, steering: Steering, scores: Sequence[float]) -> Task:
    """The policy's prompts ask for these scores. The rewards still read the plain ones."""
    collector = replace(task.dataset.collector, policy_prompt=lambda record: steering.prompt(record["prompt"], scores))
    return task.with_dataset(collector=collector)


def evaluation_at(task: Task, rows: list[Row]) -> Evaluation:
    """Summarise rows from `sample_at`, with the rewards weighted by their preference."""
    return Evaluation.of(rows, task.rewards.with_preference(rows[0]["preference"]).ranges)


def evaluate_front(task: Task, sample: PreferenceSampler) -> Evaluation:
    """The evaluation at the main preference, with the grid's unless the run has a preference. For every rank."""
    job, main = task.job, main_preference(task)
    grid = [] if preference_of(job.config) else grid_of(job.config)
    points = grid if main in grid else [*grid, main]
    file = job.folder.unfinished_front
    rows = in_pieces(task, file, len(points), lambda number: sample(points[number]), "evaluating the preferences")
    size = len(rows) // len(points)
    evaluations = [evaluation_at(task, rows[start : start + size]) for start in range(0, len(rows), size)]
    return replace(evaluations[points.index(main)], front=evaluations[: len(grid)])


def front_size(config: RunConfig) -> int:
    """About how many preferences are evaluated."""
    return 1 if preference_of(config) else len(grid_of(config))


def with_room_for_scores(task: Task, levels: Mapping[str, Sequence[str]] | None = None) -> Task:
    config = task.job.config
    if config.env:
        raise UserError("Rewards-in-Context plays in no environment. Set env=none.")

    def size(text: object) -> int:
        return len(task.policy.tokenizer.encode(str(text), add_special_tokens=False))

    if levels:  # an upper bound, since a word's tokens depend on what it follows
        tokens = sum(max(size(with_words("", [word])) + 1 for word in words) for words in levels.values())
    else:
        tokens = size(with_scores("", [-10.0] * len(objectives(config))))
    room = task.dataset.collector.room
    if room is not None and task.splits.longest_prompt + tokens > room:
        raise UserError(
            f"The scores add {tokens} tokens to a prompt, for which the model's context has no room. "
            f"Set dataset.max_prompt_tokens={room - tokens} (and dataset.eval_max_prompt_tokens, if it is set)."
        )
    return task.with_dataset(splits=replace(task.splits, longest_prompt=task.splits.longest_prompt + tokens))
