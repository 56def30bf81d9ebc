"""`algo=grpo`: Group Relative Policy Optimization (Shao et al., 2024), and the variants that `trainer.*` selects."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from pydantic import PositiveInt
from torch import Tensor
from trl import GRPOConfig

from exp.algos.grpo_parts import EntropyBonus, record_clipping
from exp.algos.on_policy import OnPolicyAlgorithm
from exp.config.schema import RunConfig
from exp.errors import UserError
from exp.job import Job
from exp.objectives import losses
from exp.objectives.advantages import gdpo, group_relative, std
from exp.objectives.kl import importance_weighted_kl, kl_estimate
from exp.objectives.masked import reply_mean
from exp.rollout.packing import by_prompt
from exp.training.batch import Batch, ScoredBatch
from exp.training.estimates.plan import describe_kl
from exp.training.experience.dynamic_sampling import DynamicSampling
from exp.training.experience.lag import Lag
from exp.training.objective import UserFunction, UserObjective
from exp.training.step import OnPolicyTrainer

AVERAGING: dict[str, losses.Averaging] = {  # by trainer.loss_type
    **dict.fromkeys(("grpo", "sapo"), "reply_mean"),
    **dict.fromkeys(("dapo", "cispo", "vespo"), "batch_tokens"),
    "bnpo": "micro_batch_tokens",
    "dr_grpo": "constant",
    "luspo": "reply_sum",
}
_TOKEN_CLIP_RANGE = 0.2, 0.2  # GSPO's own is for the mean over a reply, and hundreds of times narrower
_VLLM_MODE = "vllm_importance_sampling_mode"


class GRPOTrainer(OnPolicyTrainer):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.entropy_bonus = EntropyBonus(self.args)
        self.clip_range = (
            self.args.epsilon,
            self.args.epsilon if self.args.epsilon_high is None else self.args.epsilon_high,
        )

    @property
    def averaging(self) -> losses.Averaging:
        return AVERAGING[self.args.loss_type]

    @property
    def stale_clip_range(self) -> tuple[float, float] | None:
        if self.objective.loss or self.args.loss_type in ("cispo", "vespo"):  # which bound the weight, and mask nothing
            return None
        return _TOKEN_CLIP_RANGE if self.args.importance_sampling_level == "sequence" else self.clip_range

    def add_advantages(self, batch: Batch) -> Batch:
        """A group may lie across ranks, so each rank finds the advantages of all."""
        rewards = self.accelerator.gather(batch.rewards.contiguous()).view(-1, self.args.num_generations)
        advantages = self.advantages(rewards, batch).float()
        self.monitor.observe_advantages(advantages)
        self.record(frac_reward_zero_std=self._share_with_equal_rewards(rewards, advantages))
        return replace(batch, advantages=self.own_share(advantages)[:, None].expand_as(batch.mask))

    def advantages(self, rewards: Tensor, batch: Batch) -> Tensor:
        """How much better each reply did than its group. Both tensors are [groups, samples], over all ranks."""
        if self.objective.advantage:
            return self.objective.advantages(rewards)
        if self.args.multi_objective_aggregation == "normalize_then_sum":
            each = self.accelerator.gather(batch.each_reward.contiguous()).view(*rewards.shape, -1)
            weights = [reward.factor + self.bounds.multiplier(reward.name) for reward in self.task.rewards.each]
            return gdpo(each, rewards.new_tensor(weights))
        return group_relative(rewards, self.args.scale_rewards)

    def add_weights(self, batch: Batch) -> Batch:
        size, steps = self.args.per_device_train_batch_size, self.current_gradient_accumulation_steps
        kept = self._high_entropy_tokens(batch) if self.args.top_entropy_quantile < 1 else batch.mask

        def weights(averaging: losses.Averaging, tokens: Tensor) -> Tensor:
            lengths, mean = tokens.sum(-1).view(-1, size), batch.mean_length.view(-1, size)
            return losses.reply_weights(averaging, lengths, mean, self.args.max_completion_length).flatten() / steps

        entropy_weights = weights("micro_batch_tokens", kept)
        return replace(batch, kept=kept, weights=weights(self.averaging, batch.mask), entropy_weights=entropy_weights)

    def reply_losses(self, batch: ScoredBatch) -> Tensor:
        loss = self.token_losses(batch).where(batch.mask, 0).sum(-1) * batch.weights
        if self.entropy_bonus.is_on:  # otherwise the head is spared a backward pass of zeros
            loss = loss - self.entropy_bonus.applied_coef * (batch.entropy * batch.kept).sum(-1) * batch.entropy_weights
        replies = self.args.per_device_train_batch_size * self.current_gradient_accumulation_steps
        return loss + self.balancing_coef * batch.balancing_loss / replies

    def token_losses(self, batch: ScoredBatch) -> Tensor:
        if self.objective.loss:
            return self.objective.token_losses(batch.for_loss()) * self._corrections(batch)
        loss = self.policy_loss(batch) * self._corrections(batch)
        if not self.args.beta:
            return loss
        is_stale = self.corrects_sampler and self.source.lag
        return loss + self.args.beta * (self.kl(batch) * self.sampler_ratios(batch)[1] if is_stale else self.kl(batch))

    def policy_loss(self, batch: ScoredBatch) -> Tensor:
        args, log_ratio, advantages = self.args, self.log_ratio(batch), batch.advantages
        if args.loss_type == "cispo":
            return losses.cispo_loss(batch.log_probs, log_ratio, advantages, args.epsilon_high)
        if args.loss_type == "sapo":
            return losses.sapo_loss(log_ratio, advantages, args.sapo_temperature_pos, args.sapo_temperature_neg)
        if args.loss_type == "vespo":
            return -self._vespo_weights(batch) * advantages * batch.log_probs
        return losses.clipped_policy_loss(log_ratio, advantages, *self.clip_range, most=args.delta)[0]

    def log_ratio(self, batch: ScoredBatch) -> Tensor:
        """log(policy / old policy) of each token; or for GSPO (Zheng et al., 2025), its mean over each reply."""
        log_ratio = batch.log_probs - batch.old_log_probs
        return reply_mean(log_ratio, batch.mask) if self.args.importance_sampling_level == "sequence" else log_ratio

    def kl(self, batch: ScoredBatch) -> Tensor:
        tokens = batch.for_loss()
        if self.args.use_bias_correction_kl:
            return importance_weighted_kl(tokens.log_probs, tokens.old_log_probs, tokens.ref_log_probs)
        return kl_estimate(tokens.log_probs, tokens.ref_log_probs, "k3")

    def replies_without_gradient(self, batch: Batch) -> list[int]:
        """Every built-in policy loss is a multiple of the advantage. A group shares its prompt, so it goes whole."""
        is_known = self.is_built_in() and not self.objective.loss
        has_other_terms = self.args.beta or self.entropy_bonus.is_on or self.balancing_coef
        if not is_known or has_other_terms or not self.passes.packs:
            return []
        moves = batch.advantages.any(-1).tolist()
        groups = by_prompt(row.prompt_ids for row in batch.rows)
        return [reply for group in groups if not any(moves[reply] for reply in group) for reply in group]

    def _corrections(self, batch: ScoredBatch) -> Tensor:
        """A factor on each token's loss, which leaves it out or corrects for the sampler's probabilities."""
        args, factors = self.args, batch.kept
        if args.off_policy_mask_threshold is not None:
            sampled = batch.sampler_log_probs if args.use_vllm or self.source.lag else batch.old_log_probs
            limit = args.off_policy_mask_threshold
            factors = factors & losses.off_policy_mask(batch.log_probs, sampled, batch.advantages, batch.mask, limit)
        if not self.corrects_sampler:
            return factors
        ratio = self.sampler_weights(batch)
        is_in_weights = args.loss_type == "vespo" and not self.objective.loss
        return factors * (ratio > 0 if is_in_weights else ratio)

    def _vespo_weights(self, batch: ScoredBatch) -> Tensor:
        args, mask = self.args, batch.mask
        log_ratio = (batch.log_probs - batch.old_log_probs).clamp(-20, 20)
        if self.corrects_sampler:
            _, ratio = self.sampler_ratios(batch)
            log_ratio, mask = log_ratio + ratio.clamp(min=1e-8).log().clamp(max=20), mask & (ratio > 0)
        shapes = (args.vespo_k_pos, args.vespo_lambda_pos), (args.vespo_k_neg, args.vespo_lambda_neg)
        return losses.vespo_weights(log_ratio, batch.advantages, mask, *shapes)

    def _high_entropy_tokens(self, batch: Batch) -> Tensor:
        """The tokens that `trainer.top_entropy_quantile` keeps, ranked within each micro-batch, over all ranks."""
        entropy = batch.column(self.passes.score(self.model_wrapped, batch.rows), "entropy")
        size, kept = self.args.per_device_train_batch_size, []
        for mine, mask in zip(entropy.split(size), batch.mask.split(size), strict=True):
            everyones = mine.new_tensor(gather_object(mine[mask].tolist()))
            kept.append(losses.high_entropy_mask(mine, mask, everyones, self.args.top_entropy_quantile))
        return torch.cat(kept)

    def _share_with_equal_rewards(self, rewards: Tensor, advantages: Tensor) -> Tensor:
        if self.args.multi_objective_aggregation == "normalize_then_sum":
            return (~advantages.any()).float()
        spread = std(rewards.flatten() if self.args.scale_rewards == "batch" else rewards)
        return (spread.nan_to_num(0) == 0).float().mean()

    def record_update(self, batch: ScoredBatch) -> None:
        super().record_update(batch)
        args, metrics, size = self.args, self.metrics, self.args.per_device_train_batch_size
        self.record(entropy=metrics.token_means(batch.entropy, batch.mask, size))
        self.record_policy_loss(batch)
        if self.balancing_coef:
            self.record(aux_loss=metrics.by_micro_batch(batch.balancing_loss, size).mean(-1))
        self.record_sampler_ratios(batch)
        if self.entropy_bonus.is_on:
            loss = metrics.by_micro_batch((self.token_losses(batch) * batch.mask).sum(-1) * batch.weights, size).sum(-1)
            steps = 1 if self.averaging == "batch_tokens" else self.current_gradient_accumulation_steps
            self.entropy_bonus.observe(float(metrics.token_means(batch.entropy, batch.kept, len(batch))))
            self.record(policy_loss=loss * steps / args.world_size, entropy_coef=self.entropy_bonus.coef)

    def record_policy_loss(self, batch: ScoredBatch) -> None:
        args, metrics, size = self.args, self.metrics, self.args.per_device_train_batch_size
        if self.has_reference:
            self.record(kl=metrics.token_means(self.kl(batch), batch.mask, size))
        if self.objective.loss or args.loss_type == "sapo":
            return
        if args.loss_type == "vespo":
            self.record(
                **{"vespo/phi_seq_mean": metrics.by_micro_batch(self._vespo_weights(batch)[:, 0], size).mean(-1)}
            )
        else:
            record_clipping(metrics, self.log_ratio(batch).exp(), batch, args, *self.clip_range)

    def save_files(self, checkpoint: Path) -> None:
        self.entropy_bonus.save(checkpoint)

    def load_files(self, checkpoint: Path) -> None:
        self.entropy_bonus.load(checkpoint)


class GRPO(OnPolicyAlgorithm):
    """A reply's advantage is its reward minus its group's mean, over the group's standard deviation.

    With LoRA, the reference of the KL penalty is the policy with its adapter off. Otherwise it is a second copy of the
    model. Only the run's own sampling settings apply, and none from the model's `generation_config.json`.

    Args:
        advantage: Your own advantage, as `module.function`. It maps the total rewards of all ranks to advantages, both
            `[groups, samples]`, and replaces `trainer.scale_rewards`. A reply that no reward scored is NaN, and gets an
            advantage of 0.
        advantage_kwargs: Keyword arguments for `advantage`.
    """

    name = "grpo"
    argument_class = GRPOConfig
    trainer_class: type[GRPOTrainer] = GRPOTrainer

    def __init__(
        self,
        fast: bool = True,
        max_rows: PositiveInt | None = None,
        token_budget: PositiveInt | None = None,
        advantage: str | None = None,
        advantage_kwargs: dict[str, Any] | None = None,
        loss: str | None = None,
        loss_kwargs: dict[str, Any] | None = None,
        dynamic_sampling: DynamicSampling | None = None,
        lag: Lag = 0,
    ) -> None:
        super().__init__(fast, max_rows, token_budget)
        self.lag = lag
        self.dynamic_sampling = DynamicSampling.of(dynamic_sampling)
        self.objective = UserObjective(
            UserFunction.load("algo.advantage", advantage, advantage_kwargs),
            UserFunction.load("algo.loss", loss, loss_kwargs),
        )

    def complete_trainer(self, trainer: dict[str, Any], config: RunConfig) -> dict[str, Any]:
        self.trainer_class.check_overrides()
        if trainer.get("num_generations") == 1:
            raise UserError("trainer.num_generations=1 leaves a reply nothing to beat. Set 2 or more, or use algo=ppo.")
        if trainer.get("sync_ref_model") and (config.model.lora or not trainer.get("beta")):
            raise UserError(
                "trainer.sync_ref_model needs a reference of its own: model.lora=null and trainer.beta above 0."
            )
        if self.objective.advantage and trainer.get("multi_objective_aggregation") == "normalize_then_sum":
            raise UserError("algo.advantage gets the summed rewards. Remove trainer.multi_objective_aggregation.")
        corrects = trainer.get("use_vllm") and trainer.get("vllm_importance_sampling_correction", True)
        if corrects and trainer.get("loss_type") == "vespo" and "token" not in trainer.get(_VLLM_MODE, ""):
            raise UserError(
                f"trainer.loss_type=vespo corrects vLLM token by token. Set trainer.{_VLLM_MODE}=token_mask."
            )
        return trainer

    def describe_objective(self, config: RunConfig) -> list[tuple[str, str]]:
        lines, beta = super().describe_objective(config), self.setting(config, "beta")
        if not self.objective.loss:
            lines += [("loss", self.describe_loss(config)), describe_kl(beta, "trainer.beta", "in the loss")]
        elif beta:
            lines.append(
                ("note", "algo.loss is the whole loss: trainer.beta adds no KL penalty, but has the KL logged")
            )
        return lines

    def describe_loss(self, config: RunConfig) -> str:
        kind, level = self.setting(config, "loss_type"), self.setting(config, "importance_sampling_level")
        ratio = f"each {'reply' if level == 'sequence' else 'token'}'s ratio"
        if kind == "cispo":
            return f"cispo, with {ratio} capped at {self.setting(config, 'epsilon_high')}"
        return kind if kind in ("sapo", "vespo") else f"{kind}, with {ratio} {self.describe_clipping(config)}"

    def describe_clipping(self, config: RunConfig) -> str:
        low, high = self.setting(config, "epsilon"), self.setting(config, "epsilon_high")
        return f"clipped to [{1 - low:g}, {1 + (low if high is None else high):g}]"

    def build_trainer(self, job: Job) -> GRPOTrainer:
        task, arguments = self.prepare(job)
        own = {} if self.objective == UserObjective() else {"objective": self.objective}
        return self.trainer_class(self.load_policy(task), arguments, task, **own)
