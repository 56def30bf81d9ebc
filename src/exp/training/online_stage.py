"""The stage of GRPO, RLOO and PPO, which learn from the policy's own samples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerState

from exp.data.prompting import Prompting
from exp.evaluation.evaluator import Evaluation
from exp.evaluation.normalization import normalize_rewards
from exp.runs.files import Row
from exp.training.health import Health
from exp.training.stage import Stage
from exp.training.step import OnPolicyTrainer


class OnlineStage(Stage):
    def __init__(self, trainer: OnPolicyTrainer) -> None:
        self._task = task = trainer.task
        super().__init__(task.job, trainer, task.policy, task.splits)
        cap = f"trainer.max_completion_length={trainer.args.max_completion_length}"
        self._health = Health(task.rewards, cap, trainer.compared_replies, task.job.warn)

    def begin(self, resumed: bool) -> None:
        normalize_rewards(self._task, self.trainer.engine, self.job.folder.path if resumed else None)

    def evaluate(self, state: TrainerState) -> Evaluation:
        return self._task.evaluate(self.trainer.engine, state)

    def take_samples(self, is_last: bool) -> tuple[Sequence[Row], float | None]:
        if not (samples := self.trainer.take_samples()):
            return [], None
        self._health.observe(samples, is_last)
        totals = [total for row in samples if (total := self._task.rewards.total(row["rewards"])) is not None]
        return samples, sum(totals) / len(totals) if totals else None

    def stateful_parts(self) -> dict[str, Any]:
        rewards = {f"reward.{r.name}": getattr(r.function, "func", r.function) for r in self._task.rewards.each}
        return super().stateful_parts() | rewards

    def describe_use(self, model_folder: Path) -> None:
        Prompting(self.splits.frame, self._task.eval_sampling.stop_strings).save(model_folder, self.job.config.dataset)
