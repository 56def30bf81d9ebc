"""What GRPO, RLOO and PPO have in common, from checking their settings to loading the policy."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

from torch import nn
from transformers import PreTrainedModel
from trl import GRPOConfig

from exp.algos.arguments import training_arguments, try_arguments
from exp.algos.base import Job, Trial
from exp.algos.checkpointing import check_same_data
from exp.algos.dry_trainer import try_trainer
from exp.algos.memory import Training, estimate
from exp.algos.online_stage import OnlineStage
from exp.algos.samples import show_sample
from exp.algos.task import DEFAULT_COMPLETION_LENGTH, SamplingAlgorithm, Task, with_eval_length
from exp.algos.trainable import check_tokens, describe_trainable, load_trainable
from exp.algos.training import train
from exp.algos.trl_bridge.online import OnlineTrainer
from exp.config.batch import plan_batch
from exp.config.schema import RunConfig
from exp.config.trainer import checked_trainer
from exp.errors import UserError
from exp.models.dropout import disable_dropout
from exp.models.policy import describe_parameters
from exp.report.needs import Needs
from exp.runs.checkpoints import latest_checkpoint
from exp.runs.folder import RunFolder


class OnPolicyAlgorithm(SamplingAlgorithm):
    argument_class: ClassVar[type[GRPOConfig]]
    lora_learning_rate: ClassVar[float] = 5e-4
    steps: ClassVar[int] = 15

    @abstractmethod
    def complete_trainer(self, trainer: dict[str, Any], config: RunConfig) -> dict[str, Any]:
        """Refuse settings that can't work together, and fill in the algorithm's own defaults."""

    @abstractmethod
    def build_trainer(self, job: Job) -> OnlineTrainer:
        """Load the parts, and say the plan."""

    def complete(self, config: RunConfig) -> RunConfig:
        trainer = self.complete_trainer(checked_trainer(config.trainer, self.argument_class), config)
        trainer = {**self.defaults(config), **trainer}
        plan_batch(trainer, config.hardware.world_size)
        if not any(reward.weight for reward in config.reward.values()):
            raise UserError("Every reward has weight 0, so there is nothing to learn. Set a reward.NAME.weight.")
        _check_environment(trainer, config)
        if trainer.get("max_steps") == 0:
            raise UserError("trainer.max_steps=0 trains nothing. To evaluate only, use algo=eval.")
        return with_eval_length(config.model_copy(update={"trainer": trainer}))

    def defaults(self, config: RunConfig) -> dict[str, Any]:
        """Those that a fixed value in the YAML would get wrong."""
        return {
            "learning_rate": self.lora_learning_rate if config.model.lora else 1e-6,
            "max_completion_length": DEFAULT_COMPLETION_LENGTH,
            **({} if "num_train_epochs" in config.trainer else {"max_steps": self.steps}),
        }

    def run(self, job: Job) -> None:
        train(OnlineStage(self.build_trainer(job)), self.name.upper())

    def rehearse(self, job: Job, trial: Trial) -> Needs:
        arguments = try_arguments(self.argument_class, job.config)
        batch = plan_batch(job.config.trainer, job.config.hardware.world_size)
        task = self.load_task(job, fewest_training_prompts=batch.prompts)
        if run_dir := job.config.run_dir:
            check_same_data(latest_checkpoint(RunFolder(run_dir.expanduser()).checkpoints), task.splits)
        policy = self.load_policy(task)
        training = Training(batch, arguments.beta != 0 and not job.config.model.lora, self.second_model(policy, task))
        show_sample(task, trial)
        needs = replace(estimate(task, policy, training), downloads=task.downloads)
        try_trainer(job, self.argument_class, lambda arguments: OnlineTrainer(policy, arguments, task))
        return needs

    def second_model(self, policy: PreTrainedModel, task: Task) -> nn.Module | None:
        """For a rehearsal: one that is trained beside the policy."""
        return None

    def prepare(self, job: Job) -> tuple[Task, Any]:
        """Before any model: under ZeRO-3, making the arguments is what has models load in shards."""
        batch = plan_batch(job.config.trainer, job.config.hardware.world_size)
        task = self.load_task(job, fewest_training_prompts=batch.prompts)
        weights = [reward.factor for reward in task.rewards.each]
        return task, training_arguments(self.argument_class, job, task.policy.precision, reward_weights=weights)

    def load_policy(self, task: Task) -> PreTrainedModel:
        job, config = task.job, task.job.config
        warnings = check_tokens(task.policy, task.encoder)
        model = load_trainable(job, task.policy)
        lora = f"LoRA r{config.model.lora.r}, " if config.model.lora else ""
        batch = plan_batch(config.trainer, config.hardware.world_size)
        first, *rest = task.plan(model, lora + describe_parameters(model))
        job.say([first, *describe_trainable(task.policy, model), *rest, ("batch", batch.describe()), *warnings])
        if disable_dropout(model):
            job.note("dropout is off: on-policy training needs the same probabilities from every forward pass")
        return model


def _check_environment(trainer: dict[str, Any], config: RunConfig) -> None:
    """These samplers need every rank to call them equally often, with whole groups."""
    if config.env and (config.env.max_turns > 1 or config.env.max_episodes):
        in_step = {"use_vllm": True, "use_transformers_continuous_batching": True, "ds3_gather_for_generation": False}
        for name in (name for name, value in in_step.items() if trainer.get(name) == value):
            raise UserError(
                f"trainer.{name}={in_step[name]} needs env.max_turns=1 and env.max_episodes=null. Remove it."
            )
