"""`algo=grpo`: Group Relative Policy Optimization (Shao et al., 2024), on TRL's trainer."""

from typing import Any

from trl import GRPOConfig

from exp.algos.arguments import training_arguments
from exp.algos.base import Job
from exp.algos.task import SamplingAlgorithm, with_eval_length
from exp.algos.training import train
from exp.algos.trl_bridge.fast import FastTrainer
from exp.config.batch import plan_batch
from exp.config.schema import RunConfig
from exp.config.trainer import checked_trainer
from exp.errors import UserError
from exp.models.dropout import disable_dropout
from exp.models.policy import describe_parameters


class GRPO(SamplingAlgorithm):
    name = "grpo"

    def complete(self, config: RunConfig) -> RunConfig:
        trainer = {**_defaults(config), **checked_trainer(config.trainer, GRPOConfig)}
        plan_batch(trainer, config.hardware.world_size)
        _check_combinations(config, trainer)
        return with_eval_length(config.model_copy(update={"trainer": trainer}))

    def run(self, job: Job) -> None:
        train(self.build_trainer(job), "GRPO")

    def build_trainer(self, job: Job) -> FastTrainer:
        config = job.config
        batch = plan_batch(config.trainer, config.hardware.world_size)
        task = self.load_task(job, fewest_training_prompts=batch.prompts)
        weights = [reward.weight for reward in task.rewards.each]
        # Before the model: under ZeRO-3, making the arguments is what has it load in shards.
        arguments = training_arguments(GRPOConfig, job, task.policy.precision, reward_weights=weights)
        model = task.policy.load_trainable()
        lora = f"LoRA r{config.model.lora.r}, " if config.model.lora else ""
        job.say([*task.plan(model, lora + describe_parameters(model)), ("batch", batch.describe())])
        if disable_dropout(model):
            job.note("dropout is off: on-policy training needs the same probabilities from every forward pass")
        return FastTrainer(model, arguments, task)


def _defaults(config: RunConfig) -> dict[str, Any]:
    """Defaults that a fixed value in the YAML would get wrong."""
    defaults: dict[str, Any] = {"learning_rate": 2e-4 if config.model.lora else 1e-6, "max_completion_length": 512}
    if "num_train_epochs" not in config.trainer:
        defaults["max_steps"] = 30
    return defaults


def _check_combinations(config: RunConfig, trainer: dict[str, Any]) -> None:
    if not any(reward.weight for reward in config.reward.values()):
        raise UserError("Every reward has weight 0, so there is nothing to learn. Set a reward.NAME.weight.")
    if trainer.get("max_steps") == 0:
        raise UserError("trainer.max_steps=0 trains nothing. To evaluate only, use algo=eval.")
    if trainer.get("sync_ref_model") and (config.model.lora or not trainer.get("beta")):
        raise UserError(
            "trainer.sync_ref_model needs a reference of its own: model.lora=null and trainer.beta above 0."
        )
