"""`algo=rloo`: REINFORCE with a leave-one-out baseline (Ahmadian et al., 2024).

A whole reply is one action. So it has one probability ratio, and its KL penalty is part of its reward.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from trl import GRPOConfig

from exp.algos.grpo import GRPO, GRPOTrainer
from exp.config.scale import BatchPlan
from exp.config.schema import RunConfig
from exp.errors import UserError
from exp.objectives.advantages import leave_one_out, standardized
from exp.objectives.kl import kl_estimate
from exp.objectives.losses import clipped_policy_loss
from exp.objectives.masked import reply_sum
from exp.training.arguments import GRPO_ONLY
from exp.training.batch import Batch, ScoredBatch
from exp.training.estimates.plan import describe_kl


@dataclass
class RLOOConfig(GRPOConfig):
    """The fields of TRL's `RLOOConfig`."""

    UNUSED: ClassVar[dict[str, str | None]] = {**GRPO_ONLY, "scale_rewards": "trainer.normalize_advantages"}

    normalize_advantages: bool = False
    """Whiten the advantages over the batch."""
    reward_clip_range: tuple[float, float] | None = None
    """Clamp each reward to `[low,high]`, before the KL penalty."""


class RLOOTrainer(GRPOTrainer):
    averaging = "reply_sum"

    @property
    def needs_old_log_probs(self) -> bool:
        return super().needs_old_log_probs or bool(self.args.beta)

    def advantages(self, rewards: Tensor, batch: Batch) -> Tensor:
        rewards = rewards.clamp(*self.args.reward_clip_range or (-math.inf, math.inf))
        if self.args.beta:
            rewards = rewards - self.args.beta * self._kl_of_replies(batch).view_as(rewards)
        advantages = self.objective.advantages(rewards) if self.objective.advantage else leave_one_out(rewards)
        if self.args.normalize_advantages:
            return standardized(advantages.where(~rewards.isnan(), torch.nan))
        return advantages

    def token_losses(self, batch: ScoredBatch) -> Tensor:
        if self.objective.loss:
            return self.objective.token_losses(batch.for_loss()) * self._corrections(batch)
        reply_losses, _ = self._clipped(batch)
        return (reply_losses / batch.mask.sum(-1, keepdim=True).clamp(min=1)).expand_as(batch.mask)

    def record_policy_loss(self, batch: ScoredBatch) -> None:
        if not self.objective.loss:
            _, clipped = self._clipped(batch)
            self.record(**{"clip_ratio/region_mean": self.accelerator.gather(clipped.float()).mean()})

    def _clipped(self, batch: ScoredBatch) -> tuple[Tensor, Tensor]:
        log_ratios = batch.log_probs - batch.old_log_probs
        if self.corrects_sampler:  # a reply has one loss, so a token's weight can only go on its gradient
            log_ratios = log_ratios.detach() + self.sampler_weights(batch) * (log_ratios - log_ratios.detach())
        return clipped_policy_loss(reply_sum(log_ratios, batch.mask), batch.advantages[:, :1], *self.clip_range)

    def _kl_of_replies(self, batch: Batch) -> Tensor:
        """Each reply's KL from the reference, gathered from all ranks."""
        assert batch.old_log_probs is not None and batch.ref_log_probs is not None
        kl = self.accelerator.gather(kl_estimate(batch.old_log_probs, batch.ref_log_probs, "k1").sum(-1))
        self.record(kl=kl.mean() / batch.mean_length[0])
        return kl


class RLOO(GRPO):
    """A reply's baseline is the mean reward of the other replies to its prompt (Ahmadian et al., 2024).

    The KL penalty is subtracted from the reward, also before your own `algo.advantage` sees it. Advantages keep the
    reward's scale, so `trainer.beta` and `trainer.max_grad_norm` must suit that scale.
    """

    name = "rloo"
    argument_class = RLOOConfig
    trainer_class = RLOOTrainer

    def complete_trainer(self, trainer: dict[str, Any], config: RunConfig) -> dict[str, Any]:
        low, high = trainer.get("reward_clip_range") or (0, 1)
        if low >= high:
            raise UserError(f"trainer.reward_clip_range=[{low},{high}]: the lower bound comes first.")
        return super().complete_trainer(trainer, config)

    def passes_over_a_batch(self, config: RunConfig, batch: BatchPlan) -> tuple[int, int]:
        scorings, updates = super().passes_over_a_batch(config, batch)
        return 1 if self.setting(config, "beta") else scorings, updates

    def describe_objective(self, config: RunConfig) -> list[tuple[str, str]]:
        loss = f"REINFORCE with a leave-one-out baseline, and each reply's ratio {self.describe_clipping(config)}"
        kl = describe_kl(self.setting(config, "beta"), "trainer.beta", "in the reward")
        return [*self.objective.describe(), *([] if self.objective.loss else [("loss", loss)]), kl]
