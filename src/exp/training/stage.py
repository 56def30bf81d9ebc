"""What the training loop asks of whatever is being trained."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerState

from exp.data.splits import Splits
from exp.job import Job
from exp.models.policy import PolicyLoader
from exp.runs.files import Row
from exp.tasks.scores import Evaluation


@dataclass
class Stage(ABC):
    job: Job
    trainer: Any  # a transformers Trainer, with `Resumable` mixed in
    loader: PolicyLoader
    splits: Splits

    @abstractmethod
    def evaluate(self, state: TrainerState) -> Evaluation:
        """Score the model on the held-out records. Called on every rank."""

    @abstractmethod
    def describe_use(self, model_folder: Path) -> None:
        """Leave beside the weights what is needed to use them as they were trained."""

    def begin(self, resumed: bool) -> None:  # noqa: B027
        """Called on every rank, with the model ready."""

    def review(self, step: int, evaluation: Evaluation) -> float | None:
        """Called on every rank, once for each evaluated step. Returns the score that picks the best checkpoint."""
        return evaluation.reward["mean"]

    def read_evaluation(self, label: str, summary: Row) -> Evaluation:
        """A saved evaluation, with as much as `review` needs."""
        return Evaluation.from_summary(summary)

    def why_stop(self) -> str | None:
        """The reason, if training should end before its last step."""
        return None

    def conclude(self, step: int, evaluation: Evaluation) -> None:  # noqa: B027
        """Called on rank 0, when the last evaluation is saved."""

    def ends_phase(self, step: int) -> bool:
        """Whether long work follows this step, which is therefore saved."""
        return False

    def take_samples(self, is_last: bool) -> tuple[Sequence[Row], float | None]:
        """What the step sampled, and its mean reward."""
        return [], None

    def save_files(self, checkpoint: Path) -> None:
        """Called on every rank."""
        self.trainer.save_files(checkpoint)

    def load_files(self, checkpoint: Path) -> None:
        """Called on every rank, before any `load_state_dict`."""
        self.trainer.load_files(checkpoint)

    def stateful_parts(self) -> dict[str, Any]:
        """Those that have a `state_dict` are saved with every checkpoint."""
        return {"trainer": self.trainer, "dataset": self.splits.source, "curriculum": self.splits.curriculum}
