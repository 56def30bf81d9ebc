"""`algo=distill`: on-policy distillation (Agarwal et al., 2024).

The student samples, and at each of its own tokens moves toward the teacher's distribution. GRPO's loss can be added.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from transformers import PreTrainedModel
from trl import GRPOConfig

from exp.algos.grpo import GRPO, GRPOTrainer
from exp.config.schema import HubIdOrFolder, ModelConfig, RunConfig
from exp.data.splits import HoldOut
from exp.errors import UserError
from exp.job import Job, Trial
from exp.models.policy import PolicyLoader
from exp.models.teacher import TeacherLoader
from exp.objectives.masked import reply_mean
from exp.patching import replaced
from exp.rollout.packing import Tokens
from exp.rollout.record import Rollout
from exp.tasks.part import Part
from exp.tasks.task import Task
from exp.training.batch import Batch, ScoredBatch
from exp.training.estimates.needs import Needs
from exp.training.estimates.plan import describe_kl
from exp.training.experience.lag import Lag
from exp.training.passes import Passes, ScoredRows
from exp.training.teacher import DivergenceSettings, Teacher, prepare_student

_KL_NAMES = {1.0: "reverse KL", 0.0: "forward KL"}  # by algo.beta


@dataclass
class DistillConfig(GRPOConfig):
    def __post_init__(self) -> None:
        # GRPOConfig refuses groups of one, so it is shown twice the batch, in pairs.
        factor = 2 if self.num_generations == 1 else 1
        self._scale_batch(factor)
        super().__post_init__()
        self._scale_batch(1 / factor)

    def _scale_batch(self, factor: float) -> None:
        for name in ("num_generations", "per_device_train_batch_size", "generation_batch_size"):
            setattr(self, name, getattr(self, name) and int(getattr(self, name) * factor))


class DistillTrainer(GRPOTrainer):
    learns_from_rewards_alone = False

    def __init__(
        self,
        student: PreTrainedModel,
        args: DistillConfig,
        task: Task,
        teacher: PreTrainedModel,
        settings: DivergenceSettings,
        reward_weight: float,
    ) -> None:
        def measured(part: Part) -> Part:
            return part if part.rewards.each else replace(part, held_out_loss=self.divergences)

        super().__init__(student, args, task.with_each_part(measured))
        self.teacher, self.reward_weight = Teacher(teacher, settings, self.accelerator), reward_weight

    @property
    def compared_replies(self) -> int:
        return 1  # each is set against the teacher

    def add_advantages(self, batch: Batch) -> Batch:
        if self.reward_weight:
            return super().add_advantages(batch)
        self.monitor.observe_advantages(torch.zeros(len(batch) * self.accelerator.num_processes))
        return replace(batch, advantages=torch.zeros_like(batch.mask, dtype=torch.float32))

    def policy_loss(self, batch: ScoredBatch) -> Tensor:
        return self.reward_weight * super().policy_loss(batch)

    def token_losses(self, batch: ScoredBatch) -> Tensor:
        return batch.divergence + super().token_losses(batch)

    def replies_without_gradient(self, batch: Batch) -> list[int]:
        return []

    def backward(
        self, rows: Sequence[Tokens], chosen: Sequence[int], loss_of: Callable[[ScoredRows], Tensor]
    ) -> ScoredRows:
        with replaced(self, "passes", self.passes_with_teacher):
            return super().backward(rows, chosen, loss_of)

    def record_update(self, batch: ScoredBatch) -> None:
        super().record_update(batch)
        self.record(**{"teacher/divergence": self.metrics.token_means(batch.divergence, batch.mask, len(batch))})

    @property
    def passes_with_teacher(self) -> Passes:
        return replace(self.passes, call_model=partial(self.teacher.run_with_student, self.model))

    def divergences(self, rollouts: Sequence[Rollout]) -> list[float]:
        """Each held-out reply's mean divergence from the teacher. Every rank must call this, with replies or not."""
        rows = [replace(Tokens.of(rollout), candidates=None) for rollout in rollouts]
        with self.task.sampler.inference(self.model):
            scores = self.passes_with_teacher.score(self.model_wrapped, rows)
        if not rollouts:
            return []
        batch = Batch.of(rollouts, rewards=torch.zeros(len(rollouts), 1, device=self.accelerator.device))
        return reply_mean(batch.column(scores, "divergence"), batch.mask)[:, 0].tolist()

    def choose_paths(self) -> None:
        super().choose_paths()
        with self.engine.policy(), self.task.sampler.inference(self.model):
            prepare_student(self.model, self.accelerator)
        self.passes = replace(self.passes, plain_head_temperature=None)  # its output layer has just been checked

    def _unpackable_option(self) -> str | None:
        problem = self.teacher.why_not_packed(self.task.sequence_bound)
        return super()._unpackable_option() or (problem and f"in the teacher, {problem}")


class Distill(GRPO):
    """At every token that the student writes, it is moved toward the teacher's distribution (Agarwal et al., 2024).

    It needs only prompts. With no reward chosen, an evaluation reports the divergence as `loss`, and minus that loss
    stands for the reward. The teacher reads the student's tokens, and so the student's chat template and system prompt.
    If the two end their replies with different tokens, those count as one. Each device holds the teacher, and ZeRO-3
    shards all of it but the output layer.

    Args:
        teacher: The model to learn from, given as `model.path` is. Each of the student's tokens must have the same id
            in the teacher's tokenizer. A teacher of another family can write demonstrations with `algo=pairs` instead.
        teacher_revision: The teacher's commit, tag or branch on the hub.
        teacher_trust_remote_code: Let the teacher's repository run its own code.
        beta: 1 is the reverse KL, which punishes the student for what the teacher would not say. 0 is the forward KL,
            which punishes it for missing what the teacher might say. Between them is a Jensen-Shannon divergence. Both
            models' distributions are taken at `trainer.temperature`.
        reward_weight: The weight of GRPO's loss beside the divergence. With 0, rewards are only measured, and
            `trainer.num_generations` may be 1.
    """

    name = "distill"
    argument_class = DistillConfig
    needs_reward = False

    def __init__(
        self,
        teacher: HubIdOrFolder,
        teacher_revision: str | None = None,
        teacher_trust_remote_code: bool = False,
        beta: Annotated[float, Field(ge=0, le=1)] = 1.0,
        reward_weight: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0,
        fast: bool = True,
        max_rows: PositiveInt | None = None,
        token_budget: PositiveInt | None = None,
        lag: Lag = 0,
    ) -> None:
        super().__init__(fast, max_rows, token_budget, lag=lag)
        self._model = ModelConfig(path=teacher, revision=teacher_revision, trust_remote_code=teacher_trust_remote_code)
        self._beta, self._reward_weight = beta, reward_weight

    def complete_trainer(self, trainer: dict[str, Any], config: RunConfig) -> dict[str, Any]:
        if self._reward_weight and not config.reward:
            raise UserError("algo.reward_weight needs a reward. Choose one, such as reward=accuracy.")
        if self._reward_weight:
            return super().complete_trainer(trainer, config)
        super().complete_trainer({**trainer, "num_generations": 2}, config)  # no reply has to beat another
        return trainer

    def load_task(self, job: Job, fewest_training_prompts: int = 0, hold_out: HoldOut = True) -> Task:
        """The teacher is checked before any data is read. The student also stops at the teacher's end tokens."""
        config = job.config
        student = PolicyLoader(config.model, config.hardware, job.device)
        model = self._model.model_copy(update={"dtype": config.model.dtype})
        self._teacher = teacher = TeacherLoader(model, student, config.hardware, job.device)
        task = super().load_task(job, fewest_training_prompts, hold_out).stopping_at(teacher.end_ids)
        teacher.check_context(task.longest_sequence)
        self._ends = teacher.joined_ends(task.eval_sampling.end_ids)
        return task

    def describe_objective(self, config: RunConfig) -> list[tuple[str, str]]:
        name = _KL_NAMES.get(self._beta, f"Jensen-Shannon divergence at beta {self._beta:g}")
        terms = [f"the {name} between student and teacher"]
        if self._reward_weight:
            terms.append(f"{self._reward_weight:g} x GRPO's loss ({self.describe_loss(config)})")
        if beta := config.trainer.get("beta"):
            terms.append(f"{beta:g} x the KL from the starting model (trainer.beta, not algo.beta)")
        lines = [("loss", ", plus ".join(terms))]
        if config.reward and not self._reward_weight:
            lines.append(("", "rewards are only measured; to train on them too, set algo.reward_weight"))
        lines.append(describe_kl(self.setting(config, "beta"), "trainer.beta", "in the loss"))
        return lines

    def frozen_teacher(self, task: Task) -> PreTrainedModel:
        model = self._teacher.load()
        task.job.say(self._teacher.describe(self._ends))
        return model

    def build_trainer(self, job: Job) -> DistillTrainer:
        task, arguments = self.prepare(job)
        student, teacher = self.load_policy(task), self.frozen_teacher(task)
        autocasts = not arguments.cast_lm_head_to_fp32
        settings = DivergenceSettings(
            self._beta, arguments.temperature, self._teacher.vocabulary, self._ends, autocasts
        )
        return DistillTrainer(student, arguments, task, teacher, settings, self._reward_weight)

    def rehearse(self, job: Job, trial: Trial) -> Needs:
        needs = super().rehearse(job, trial)
        return replace(needs, downloads=[*needs.downloads, self._teacher.source.fetch_weights])
