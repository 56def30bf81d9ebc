"""`dataset=reasoning_gym`: generated questions, each with a scorer (Stojanovski et al., 2025)."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib import metadata
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from exp.config.parts import data_key
from exp.config.schema import Section
from exp.data.rows import Record, Row, Source, Table, numbered
from exp.errors import UserError
from exp.progress import made_progress
from exp.verifiers.process import VerifierError, verifier

SECONDS_TO_GENERATE = 120
_TRIES = 50  # at finding a question that is new

Share = Annotated[float, Field(ge=0, le=1)]


class TaskSettings(Section):
    weight: PositiveFloat = 1.0
    """The task's share of the questions, relative to the others'."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """The task's own settings."""


class CurriculumSettings(Section):
    window: PositiveInt = 64
    """How many of the latest replies decide. The count starts anew when the level changes."""
    raise_at: Share = 0.7
    """The exact accuracy at which the level rises."""
    lower_at: Share = 0.1
    """The exact accuracy at which it falls."""
    start_level: NonNegativeInt = 0
    """The first level."""
    max_level: NonNegativeInt | None = None
    """The highest level. `null` takes the task's last, which may be slow to generate."""


def load_gym(
    task: str | None = None,
    settings: dict[str, Any] | None = None,
    tasks: dict[str, TaskSettings | PositiveFloat] | None = None,
    curriculum: CurriculumSettings | bool = False,
    size: int = 2000,
    eval_size: float = 64,
    seed: int = 0,
) -> Source:
    """Any task of reasoning-gym (Stojanovski et al., 2025). Rewards get the columns `answer` and `task`.

    Held-out questions come equally from each task and from another seed. `reward=accuracy` uses each task's own scorer,
    made stricter: a reply is never run as Python, a number gets all or nothing, and no credit is given for merely
    containing the right answer or for any attempt. The tasks `boxnet`, `graph_color`, `propositional_logic`,
    `rubiks_cube` and `rush_hour` have no single right answer to show.

    Args:
        task: The task's name. `null` takes `chain_sum`.
        settings: The task's own settings, as in `dataset.settings.max_terms=3`.
        tasks: Several tasks, in place of `task` and `settings`. Each is a weight, as in `dataset.tasks.gcd=2`, or has
            the next two keys.
        curriculum: With `true`, or any of the next keys, each task moves through its levels of difficulty by recent
            accuracy. What `settings` names stays fixed. The held-out questions cover all levels, and never change.
    """
    if tasks and (task or settings):
        raise UserError(
            f"Set either {data_key()}.task=NAME with its {data_key()}.settings, or a mix: "
            f"{data_key()}.tasks.NAME=WEIGHT."
        )
    if eval_size < 1:
        raise UserError(
            f"{data_key()}.eval_size={eval_size} is a share, but these questions have no end. Give a count."
        )
    given = tasks or {task or "chain_sum": TaskSettings(settings=settings or {})}
    mix = {name: TaskSettings(weight=value) if isinstance(value, float) else value for name, value in given.items()}
    rules = CurriculumSettings() if curriculum is True else curriculum or None
    questions = _Questions(mix, rules, seed)
    identity = partial(str, [metadata.version("reasoning_gym"), size, eval_size])
    name = f"reasoning-gym's {', '.join(mix)}"
    return Source(
        [Table(name, partial(questions.for_training, size), identity)],
        [Table("questions of another seed", partial(questions.held_out, int(eval_size)), identity)],
        curriculum=GymCurriculum(questions, rules) if rules else None,
    )


class _Questions:
    def __init__(self, mix: Mapping[str, TaskSettings], rules: CurriculumSettings | None, seed: int) -> None:
        self._mix, self._seed = mix, seed
        self.levels = {task: _levels(task, mix[task].settings, rules) for task in mix}
        self.start = {task: _start(task, levels, rules) for task, levels in self.levels.items()}

    def for_training(self, count: int) -> Iterator[Row]:
        tasks = zip(range(count), self._tasks(), strict=False)
        return iter(numbered("dataset", (self.make(task, self.start[task], "train", n) for n, task in tasks)))

    def held_out(self, count: int) -> Iterator[Row]:
        """Different questions, as far as the tasks have that many, and from every task and level alike."""
        found: dict[str, Record] = {}
        for index, task in ((index, task) for index in range(_TRIES * count) for task in self._mix):
            made_progress()
            record = self.make(task, self.levels[task][index % len(self.levels[task])], "eval", index)
            found.setdefault(record["prompt"], record)
            if len(found) == count:
                break
        return iter(numbered("held-out questions", found.values()))

    def make(self, task: str, level: int | None, stream: str, index: int) -> Record:
        seed = f"{self._seed} {stream}"
        address = {"task": task, "settings": self._mix[task].settings, "level": level, "seed": seed, "index": index}
        try:
            made = verifier().call("gym_question", SECONDS_TO_GENERATE, address=address)
        except VerifierError as error:
            at = "" if level is None else f" at level {level}"
            advice = f"Lower {data_key()}.curriculum.max_level, or change" if level else "Change"
            raise UserError(
                f"reasoning-gym's {task} can't make a question{at}: {error}. {advice} its settings."
            ) from None
        return {**made, "task": task, "gym_address": address}

    def _tasks(self) -> Iterator[str]:
        chance, weights = random.Random(f"{self._seed} train"), [task.weight for task in self._mix.values()]
        return (chance.choices(list(self._mix), weights)[0] for _ in itertools.count())


def _levels(task: str, settings: dict[str, Any], rules: CurriculumSettings | None) -> Sequence[int | None]:
    checked = verifier().call("gym_check", SECONDS_TO_GENERATE, task=task, settings=settings)
    if "problem" in checked:
        raise UserError(f"dataset: {checked['problem']}")
    if not rules:
        return [None]
    if not checked["levels"]:
        raise UserError(f"reasoning-gym's {task} has no curriculum. Set {data_key()}.curriculum=false.")
    if rules.lower_at >= rules.raise_at:
        raise UserError(f"{data_key()}.curriculum needs its lower_at below its raise_at.")
    return [level for level in checked["levels"] if rules.max_level is None or level <= rules.max_level]


def _start(task: str, levels: Sequence[int | None], rules: CurriculumSettings | None) -> int | None:
    if not rules:
        return None
    if not (reachable := [level for level in levels if (level or 0) >= rules.start_level]):
        raise UserError(f"{task} has no level from {data_key()}.curriculum.start_level up to max_level. Widen them.")
    return reachable[0]


class GymCurriculum:
    """Each task has its own level. Every rank observes every reply, so all agree on it."""

    def __init__(self, questions: _Questions, rules: CurriculumSettings) -> None:
        self._questions, self._rules = questions, rules
        self._levels = dict(questions.start)
        self._recent: dict[str, deque[float]] = {task: deque(maxlen=rules.window) for task in questions.levels}

    def pose(self, record: Record, is_allowed: Callable[[Record], bool]) -> Record:
        task, index = record["task"], record["gym_address"]["index"]
        level = self._levels[task]
        for attempt in range(_TRIES):
            if is_allowed(posed := self._questions.make(task, level, "train" + "+" * attempt, index)):
                return posed
        raise UserError(
            f"The questions of {task} at level {level} are all held out or too long. "
            f"Lower {data_key()}.eval_size or {data_key()}.curriculum.max_level."
        )

    def observe(self, measures: Sequence[Mapping[str, float]]) -> dict[str, float]:
        results = [(name.partition("/exact/")[2], value) for row in measures for name, value in row.items()]
        in_use = {f"curriculum/level/{task}": float(level or 0) for task, level in self._levels.items()}
        for task, recent in self._recent.items():
            recent.extend(value for name, value in results if name == task)
            if len(recent) == recent.maxlen:
                self._adjust(task, sum(recent) / len(recent))
        return in_use

    def _adjust(self, task: str, accuracy: float) -> None:
        levels, move = (
            self._questions.levels[task],
            (accuracy >= self._rules.raise_at) - (accuracy <= self._rules.lower_at),
        )
        if move and 0 <= (place := levels.index(self._levels[task]) + move) < len(levels):
            self._levels[task] = levels[place]
            self._recent[task].clear()

    def state_dict(self) -> Any:
        return self._levels, self._recent

    def load_state_dict(self, state: Any) -> None:
        self._levels, self._recent = state
