"""The stage of GRPO, RLOO and PPO, which learn from the policy's own samples."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import TrainerState

from exp.config.measures import bounds_of
from exp.config.scale import samples_per_prompt
from exp.runs.files import Row
from exp.tasks.normalization import normalize_rewards
from exp.tasks.part import Part
from exp.tasks.scores import Evaluation
from exp.tasks.trends import GamingWatch, Peak
from exp.training.exporting import record_best
from exp.training.health import Health, RewardSignal
from exp.training.stage import Stage
from exp.training.step import OnPolicyTrainer


class OnlineStage(Stage):
    def __init__(self, trainer: OnPolicyTrainer) -> None:
        self._task = task = trainer.task
        super().__init__(task.job, trainer, task.policy, task.splits)
        self._health = [self._health_of(part) for part in task.training_parts.values()]
        bounded, masks = bounds_of(task.job.config), trainer.args.mask_truncated_completions
        self._signal = (
            RewardSignal(trainer.compared_replies, masks, bounded) if trainer.learns_from_rewards_alone else None
        )
        self._peak, self._gaming = Peak(task.job.config), GamingWatch(task.job.config)

    def _health_of(self, part: Part) -> Health:
        limit = part.settings.training_limit if part.settings.key else self.trainer.args.max_completion_length
        return Health(part, "trainer.max_completion_length", limit, self.trainer.compared_replies)

    def begin(self, resumed: bool) -> None:
        if resumed and self._signal:
            self._signal.assume_seen()  # unless the checkpoint has its state, which is loaded next
        normalize_rewards(self._task, self.trainer.engine, self.job.folder.path if resumed else None)

    def evaluate(self, state: TrainerState) -> Evaluation:
        self.trainer.source.settle()
        evaluation = self._task.evaluate(self.trainer.engine, state)
        self.trainer.monitor.silence.observe(evaluation.rows, samples_per_prompt(self.job.config.eval))
        return evaluation

    def review(self, step: int, evaluation: Evaluation) -> float | None:
        self._peak.observe(step, evaluation)
        for warning in self._gaming.observe(step, evaluation):
            self.job.warn(warning)
        return self._peak.score(evaluation)

    def read_evaluation(self, label: str, summary: Row) -> Evaluation:
        saved = replace(Evaluation.from_summary(summary), bounds=bounds_of(self.job.config))
        return saved.read_saved(self.job.folder, label)

    def why_stop(self) -> str | None:
        if not self._peak.has_passed:
            return None
        return f"{self._peak.measure} has clearly fallen since step {self._peak.step}; eval.patience=null goes on"

    def conclude(self, step: int, evaluation: Evaluation) -> None:
        record_best(self.job, self._peak, step, evaluation)

    def take_samples(self, is_last: bool) -> tuple[Sequence[Row], float | None]:
        samples = self.trainer.monitor.take_samples()
        if self._signal:
            self._signal.observe(samples, is_last)
        if not samples:
            return [], None
        for health in self._health:
            health.observe([row for row in samples if row.get("kept", True)], is_last)
        if self.trainer.source.dynamic_sampler:  # the mean of these samples would be biased
            reward = self.trainer.unlogged["reward"][-1]
            return samples, None if math.isnan(reward) else reward
        totals = [row["reward"] for row in samples if row["reward"] is not None]
        return samples, sum(totals) / len(totals) if totals else None

    def save_files(self, checkpoint: Path) -> None:
        super().save_files(checkpoint)
        self.trainer.source.save_in_flight(checkpoint)

    def load_files(self, checkpoint: Path) -> None:
        super().load_files(checkpoint)
        self.trainer.source.load_in_flight(checkpoint, self.trainer.state)

    def stateful_parts(self) -> dict[str, Any]:
        rewards = {f"reward.{r.name}": r.function.inner for r in self._task.rewards.each}
        own = {"bounds": self.trainer.bounds, "peak": self._peak, "gaming": self._gaming, "signal": self._signal}
        sampler = {"dynamic_sampling": self.trainer.source.dynamic_sampler}
        return super().stateful_parts() | self._task.stateful_parts() | rewards | sampler | own

    def describe_use(self, model_folder: Path) -> None:
        self._task.save_prompting(model_folder)
