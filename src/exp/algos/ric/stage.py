"""One fine-tuning whose data changes: first the dataset's replies, then in each round the best of the model's own."""

import functools
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from datasets import Dataset
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt
from transformers import TrainerState

from exp.algos.offline.sft import labelled
from exp.algos.offline.trainers import ScheduledSFTTrainer
from exp.algos.ric.labelling import Labeller
from exp.algos.ric.steering import fit_steering, ignored_objectives, is_degenerate, is_scored, near_front, shuffle_test
from exp.config.measures import objectives
from exp.data.chat.prompting import TargetMapping
from exp.data.rows import Record
from exp.errors import UserError
from exp.rollout.settings import derive_seed
from exp.runs.compute import clock
from exp.runs.files import Row
from exp.tasks.front import evaluate_front, evaluation_at, main_preference, sample_at
from exp.tasks.normalization import normalize_rewards
from exp.tasks.scores import Evaluation
from exp.training.stage import Stage


@dataclass
class Settings:
    """The `algo.*` settings."""

    replies: Literal["pair", "demonstration"] = "pair"
    """Learn first from both replies of each `pair`, or from each `demonstration`."""
    offline_steps: PositiveInt = 1000
    """Steps on the dataset's own replies."""
    rounds: NonNegativeInt = 2
    """Rounds of sampling and learning after those."""
    round_samples: PositiveInt = 2000
    """Replies that each round samples, at temperature 1."""
    round_steps: PositiveInt = 200
    """Steps in each round."""
    quantile: Annotated[float, Field(ge=0, le=1)] = 0.7
    """A round keeps the replies that are at or above this quantile on any reward."""
    offline_ratio: Annotated[FiniteFloat, Field(ge=0)] = 0.5
    """Rows of the dataset that are mixed in for each reply that a round keeps."""
    low: Annotated[FiniteFloat, Field(le=0)] | None = None
    """The lowest score to ask for, in standard deviations. `null` takes the data's lowest."""
    high: Annotated[FiniteFloat, Field(gt=0)] | None = None
    """The highest score to ask for, in standard deviations. `null` takes the data's highest."""
    mapping: TargetMapping = "l2"
    """The function `f` of a preference. `l2` divides it by its Euclidean norm, `max` by its largest share, and `linear`
    leaves it as it is.
    """
    fast: bool = True
    max_rows: PositiveInt | None = None
    token_budget: PositiveInt | None = None
    levels: dict[str, list[str]] | None = None
    """Words to write in place of each reward's score, from the worst to the best, as in
    `'algo.levels.sentiment=[negative,neutral,positive]'`. A small model with little data may never learn what the
    numbers mean.
    """

    @property
    def steps(self) -> int:
        return self.offline_steps + self.rounds * self.round_steps

    def check_levels(self, objectives: Sequence[str]) -> None:
        if self.levels and set(self.levels) != set(objectives):
            raise UserError(
                f"algo.levels has words for {', '.join(self.levels)}, but the objectives are {', '.join(objectives)}. "
                "Give words for each of them, or set algo.levels=null to write numbers."
            )
        for name, words in (self.levels or {}).items():
            if len(words) < 2 or len({word.strip() for word in words} - {""}) < len(words):
                raise UserError(f"algo.levels.{name} needs two or more different words, such as [low,medium,high].")

    def round_at(self, steps_done: int) -> tuple[int, int]:
        """The round that the next step is in, with 0 for the offline stage, and the steps done in that."""
        if steps_done < self.offline_steps:
            return 0, steps_done
        rounds_done, within = divmod(steps_done - self.offline_steps, self.round_steps)
        return rounds_done + 1, within


class RicStage(Stage):
    def __init__(self, trainer: ScheduledSFTTrainer, labeller: Labeller, settings: Settings) -> None:
        self._task, self._labeller, self._settings = labeller.task, labeller, settings
        super().__init__(self._task.job, trainer, self._task.policy, self._task.splits)
        self._names = objectives(self.job.config)
        self._round: tuple[int, list[Row]] | None = None
        self._samples: list[Row] = []
        trainer.records_at = self._records_at

    def begin(self, resumed: bool) -> None:
        task, settings = self._task, self._settings
        if self.job.is_main:
            self._forget_later_work(self.trainer.state.global_step)
        with self.trainer.whole_policy() as policy:
            task.check_fast_path(policy)
            normalize_rewards(task.with_dataset(splits=self._labeller.prompts), policy, self.job.folder.path)
        with clock.during("rewards"):
            rows = self._labeller.given(self._file(0))
        self._offline = [row for row in rows if is_scored(row, self._names)]
        weights = {name: self.job.config.reward[name].weight for name in self._names}
        steering = fit_steering(self._offline, weights, settings.low, settings.high, settings.mapping)
        self._steering = replace(steering, levels=settings.levels or {})
        self.job.say(self._describe_offline(rows))
        held_out = self._labeller.given_held_out(self.job.folder.checkpoints / "round-0-held-out.jsonl")
        self._held_out = [row for row in held_out if is_scored(row, self._names)]
        if len(self._held_out) < 2:
            self.job.note("the held-out prompts have too few scored replies to test whether the model reads the scores")

    def ends_phase(self, step: int) -> bool:
        return self._settings.round_at(step)[1] == 0

    def evaluate(self, state: TrainerState) -> Evaluation:
        evaluation = self._evaluate_samples(state)
        if not state.global_step or len(self._held_out) < 2:
            return evaluation
        tested = shuffle_test(self._held_out, self._names, self._losses, self.job.config.eval.seed)
        if state.global_step >= state.max_steps and (names := ignored_objectives(tested, self._names)):
            self.job.warn(
                f"the model may not read the scores of {', '.join(names)}: shuffling them doesn't clearly raise its "
                "loss on held-out replies (loss_rise). Try algo.levels or more rows; see docs/algorithms.md."
            )
        return replace(evaluation, metrics=evaluation.metrics | tested)

    def take_samples(self, is_last: bool) -> tuple[Sequence[Row], float | None]:
        samples, self._samples = self._samples, []
        return samples, None

    def describe_use(self, model_folder: Path) -> None:
        self._task.save_prompting(model_folder)
        self._steering.save(model_folder)

    def _evaluate_samples(self, state: TrainerState) -> Evaluation:
        task = self._task
        with self.trainer.whole_policy() as policy:
            # The starting model has never seen a score, so it gets the plain prompt.
            sample = functools.partial(sample_at, task, policy, steering=self._steering if state.global_step else None)
            if state.global_step < state.max_steps:
                return evaluation_at(task, sample(main_preference(task)))
            return evaluate_front(task, sample)

    def _losses(self, rows: Sequence[Row]) -> list[float]:
        records = [{**record, "length": len(record["input_ids"])} for record in map(self._record, rows)]
        return [measures["loss"] for measures in self.trainer.measure_all(Dataset.from_list(records), self.job.console)]

    def _records_at(self, steps_done: int, count: int) -> list[Record]:
        """The next step's records, for all ranks. They follow from the seed and the step, so resuming is exact."""
        number, within = self._settings.round_at(steps_done)
        if not (self._round and self._round[0] == number):
            self._round = number, (self._online_rows(number, is_new=not within) if number else self._offline)
        rows, seed = self._round[1], self.job.config.seed
        places = (divmod(place, len(rows)) for place in range(within * count, (within + 1) * count))
        return [self._record(rows[_order(len(rows), derive_seed(seed, number, epoch))[n]]) for epoch, n in places]

    def _record(self, row: Row) -> Record:
        """A row to learn. Its prompt holds the scores that the reply got, whatever was asked for."""
        prompt = self._steering.prompt(row["prompt"], self._steering.z_scores(row["rewards"]))
        return labelled(self._task.dataset.encoder.for_record(row).encode(prompt), row["ids"])

    def _online_rows(self, number: int, is_new: bool) -> list[Row]:
        settings = self._settings
        with clock.during("sampling"), self.trainer.whole_policy() as policy:
            rows = self._labeller.sampled(self._file(number), policy, self._steering, number, settings.round_samples)
        sound = [row for row in rows if not is_degenerate(row["completion"])]
        scored = [row for row in sound if is_scored(row, self._names)]
        kept = near_front(scored, self._steering, settings.quantile)
        chance = random.Random(derive_seed(self.job.config.seed, number))
        mixed = chance.sample(self._offline, round(min(len(self._offline), settings.offline_ratio * len(kept))))
        faults = f"{len(rows) - len(sound)} degenerate, {len(sound) - len(scored)} unscored"
        if not kept:
            raise UserError(f"Round {number} has no reply to learn from ({faults}). Raise algo.offline_steps.")
        self.job.say([("round", f"{number}: of {len(rows)} replies {faults}, {len(kept)} kept; {len(mixed)} offline")])
        chosen = set(map(id, kept))
        if is_new:
            self._samples = [{k: v for k, v in row.items() if k != "ids"} | {"kept": id(row) in chosen} for row in rows]
        return kept + mixed

    def _file(self, number: int) -> Path:
        return self.job.folder.checkpoints / f"round-{number}.jsonl"

    def _forget_later_work(self, steps_done: int) -> None:
        """Delete what was sampled from weights that were not saved."""
        for number in range(self._settings.round_at(steps_done)[0] + 1, self._settings.rounds + 1):
            self._file(number).unlink(missing_ok=True)
        if steps_done < self._settings.steps:
            self.job.folder.unfinished_front.unlink(missing_ok=True)

    def _describe_offline(self, rows: Sequence[Row]) -> list[tuple[str, str]]:
        cut, limit = sum(row["stop"] == "length" for row in rows), self._task.eval_sampling.max_new_tokens
        counts = f"{len(self._offline)} replies are scored, {len(rows) - len(self._offline)} are not"
        return [("offline", f"{counts}; {cut} were cut to trainer.max_completion_length={limit} first")] + [
            ("", self._describe_scale(number, name)) for number, name in enumerate(self._names, 1)
        ]

    def _describe_scale(self, number: int, name: str) -> str:
        scale = self._steering.scales[name]
        spread = f"{name}: mean {scale.mean:.3g}, std {abs(scale.unit):.3g}, z {scale.low:.1f} to {scale.high:.1f}"
        if not (words := self._steering.levels.get(name)):
            return f"<rm{number}_score> is {spread}"
        counts = Counter(scale.level(scale.z_score(row["rewards"][name]), len(words)) for row in self._offline)
        return f"{spread}; " + ", ".join(f"{counts[level]} {word}" for level, word in enumerate(words))


@functools.lru_cache(maxsize=1)
def _order(count: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)
