"""`algo=grpo`: Group Relative Policy Optimization (Shao et al., 2024), on TRL's trainer."""

from typing import Any

from trl import GRPOConfig

from exp.algos.base import Job
from exp.algos.on_policy import OnPolicyAlgorithm
from exp.algos.trl_bridge.grouped import GroupTrainer
from exp.config.schema import RunConfig
from exp.errors import UserError


class GRPO(OnPolicyAlgorithm):
    name = "grpo"
    argument_class = GRPOConfig
    trainer_class = GroupTrainer

    def complete_trainer(self, trainer: dict[str, Any], config: RunConfig) -> dict[str, Any]:
        if trainer.get("num_generations") == 1:
            raise UserError("trainer.num_generations=1 leaves a reply nothing to beat. Set 2 or more, or use algo=ppo.")
        if trainer.get("sync_ref_model") and (config.model.lora or not trainer.get("beta")):
            raise UserError(
                "trainer.sync_ref_model needs a reference of its own: model.lora=null and trainer.beta above 0."
            )
        return trainer

    def build_trainer(self, job: Job) -> GroupTrainer:
        task, arguments = self.prepare(job)
        return self.trainer_class(self.load_policy(task), arguments, task)
