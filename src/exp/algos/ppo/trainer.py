"""PPO's part of the step: a critic judges every token, and both models learn from the batch a few times over."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from trl import GRPOConfig

from exp.algos.ppo.actor_critic import ActorCriticTrainer
from exp.errors import UserError
from exp.objectives.advantages import gae, token_rewards
from exp.objectives.kl import KLEstimator, adapted_kl_coef, kl_estimate
from exp.objectives.losses import clipped_policy_loss, clipped_value_loss
from exp.objectives.masked import explained_variance, masked_mean, whiten
from exp.rollout.settings import derive_seed
from exp.runs.record import Branch
from exp.training.arguments import GRPO_ONLY
from exp.training.batch import Batch, ScoredBatch

Fraction = Annotated[float, Field(ge=0, le=1)]
_TERMS = ("loss", "policy_loss", "value_loss", "clip_ratio/policy", "clip_ratio/value", "approx_kl", "entropy")
_KL_SLACK = 1.5  # how far past `target_kl` the policy may move before the step ends


@dataclass
class PPOConfig(GRPOConfig):
    """Under the names and defaults of TRL's former `PPOConfig`. Sampling, logging and saving are as for GRPO."""

    UNUSED: ClassVar[dict[str, str | None]] = {
        **GRPO_ONLY,
        "beta": "trainer.kl_coef",
        "num_iterations": "trainer.num_ppo_epochs",
        "scale_rewards": "trainer.whiten_rewards",
        **dict.fromkeys(("epsilon", "epsilon_high"), "trainer.cliprange"),
        **dict.fromkeys(("generation_batch_size", "steps_per_generation"), "trainer.num_mini_batches"),
        **dict.fromkeys(("log_completions", "log_completions_hub_repo"), "the run's samples.jsonl"),
        **dict.fromkeys(("sync_ref_model", "ref_model_mixup_alpha", "ref_model_sync_steps")),
        **dict.fromkeys(("router_aux_loss_coef", "neftune_noise_alpha", "use_transformers_continuous_batching")),
    }

    total_episodes: PositiveInt | None = None
    """The run's length in replies, rounded up to whole steps. `max_steps` wins if both are set."""
    num_ppo_epochs: PositiveInt = 4
    """Passes over each sampled batch."""
    num_mini_batches: PositiveInt = 1
    """Optimizer steps in each pass."""
    target_kl: PositiveFloat | None = None
    """End a step after the first minibatch whose `approx_kl` is above 1.5 times this."""

    kl_coef: NonNegativeFloat = 0.05
    """The weight of the KL penalty. With 0, no reference is kept and KL is not measured."""
    kl_estimator: KLEstimator = "k1"
    """`k1` is the plain log-ratio to the reference, and `k3` an estimate that is never negative."""
    adap_kl_ctrl: bool = False
    """Adapt `kl_coef` so that `kl_per_reply` nears `target`."""
    target: PositiveFloat = 6.0
    """The KL of a whole reply that `adap_kl_ctrl` aims for."""
    horizon: PositiveInt = 10_000
    """`adap_kl_ctrl` changes `kl_coef` by at most 20% in this many replies."""

    missing_eos_penalty: NonNegativeFloat | None = None
    """Subtracted from the reward of a reply that was cut off at the length limit. The logged `reward` is before it."""
    whiten_rewards: bool = False
    """Scale the tokens' rewards to variance 1, around their mean."""
    gamma: Fraction = 1.0
    """The discount of generalized advantage estimation (GAE)."""
    lam: Fraction = 0.95
    """GAE's lambda. Lower values rely more on the critic."""

    cliprange: PositiveFloat = 0.2
    """The probability ratio is clipped to 1 plus or minus this."""
    cliprange_value: PositiveFloat = 0.2
    """How far a step may move one of the critic's values."""
    vf_coef: NonNegativeFloat = 0.1
    """The weight of the value loss."""
    critic_learning_rate: NonNegativeFloat | None = None
    """For the value head and a separate critic. `null` takes ten times `learning_rate`, but the same rate with LoRA at
    the small sizes of a CPU or `scale=quick`.
    """

    num_generations: int = 1
    """Replies to each prompt. More than one share the prompt's computation."""
    router_aux_loss_coef: float = 0.0
    vllm_importance_sampling_mode: str = "token_truncate"
    """As for GRPO, but by token, since to PPO each token is an action. The critic's targets are not corrected."""

    def __post_init__(self) -> None:
        # To transformers' Trainer, a step of PPO is one batch. It is `algo.token_budget` that cuts it into passes.
        self.per_device_train_batch_size: int = self.per_device_train_batch_size * self.gradient_accumulation_steps
        self.gradient_accumulation_steps: int = 1
        self.beta = self.kl_coef  # above 0, the trainer keeps a reference
        # GRPOConfig refuses groups of one, so it is shown two batches in pairs.
        group_size, self.num_generations, self.steps_per_generation = self.num_generations, 2, 2
        super().__post_init__()
        self.num_generations, self.steps_per_generation = group_size, 1
        self.generation_batch_size = self.per_device_train_batch_size * self.world_size


class PPOTrainer(ActorCriticTrainer):
    args: PPOConfig

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.kl_coef = self.args.kl_coef

    @property
    def stale_clip_range(self) -> tuple[float, float] | None:
        return None if self.objective.loss else (self.args.cliprange, self.args.cliprange)

    def add_log_probs(self, batch: Batch) -> Batch:
        scores = self.passes.score(self.model_wrapped, batch.rows)
        batch = super().add_log_probs(batch)
        return replace(batch, old_log_probs=batch.column(scores), old_values=batch.column(scores, "values"))

    def add_advantages(self, batch: Batch) -> Batch:
        """From here on every rank holds all replies, so that the maths needs no word between ranks."""
        args, batch = self.args, batch.of_all_ranks(self.accelerator)
        mask, kl = batch.mask & ~batch.rewards.isnan()[:, None], self._kl(batch)
        scores = _in_float32(batch.rewards).nan_to_num(0) - (args.missing_eos_penalty or 0) * batch.was_cut
        rewards = token_rewards(scores, kl, mask, self.kl_coef)
        if args.whiten_rewards:
            rewards = whiten(rewards, mask, keep_mean=True)
        advantages = gae(rewards, batch.old_values, mask, args.gamma, args.lam)
        # Returns come from the advantages as they are, or the critic would learn a scale that changes every step.
        batch = replace(batch, mask=mask, advantages=whiten(advantages, mask), returns=advantages + batch.old_values)
        self.monitor.observe_advantages(batch.advantages.where(mask, 0).sum(-1) / mask.sum(-1).clamp(min=1))
        return batch

    def split(self, batch: Batch) -> list[Batch]:
        return [batch]

    def update(self, batch: Batch) -> Tensor:
        self._record_batch(batch)
        losses, minibatches = [], list(self.minibatches(len(batch)))
        # Momentum would move the weights on a minibatch with no tokens. Trainer needs one pass, though.
        for minibatch in [part for part in minibatches if batch.mask[part].any()] or minibatches[:1]:
            means = self.learn(batch, minibatch)
            losses.append(means.pop("loss"))
            self.record(**means)
            if self.args.target_kl and means["approx_kl"] > _KL_SLACK * self.args.target_kl:
                break
        self.record(optimizer_steps=len(losses))
        if self.args.adap_kl_ctrl and batch.mask.any():
            kl = _per_reply(self._kl(batch), batch.mask)
            self.kl_coef = adapted_kl_coef(self.kl_coef, kl, self.args.target, len(batch), self.args.horizon)
        return torch.stack(losses).mean()

    def minibatches(self, replies: int) -> Iterator[Tensor]:
        """Indices of replies, shuffled anew for each epoch, and the same on every rank."""
        generator = torch.Generator().manual_seed(derive_seed(self.args.seed, self.state.global_step, -1))
        for _ in range(self.args.num_ppo_epochs):
            yield from torch.randperm(replies, generator=generator).tensor_split(self.args.num_mini_batches)

    def learn(self, batch: Batch, minibatch: Tensor) -> dict[str, Tensor]:
        """One optimizer step. Returns the mean of each term over the minibatch's tokens."""
        tokens = batch.mask[minibatch].sum().clamp(min=1)
        totals = torch.zeros(len(_TERMS), device=tokens.device)

        def loss_of(part: ScoredBatch) -> Tensor:
            terms = self.terms(part)
            sums = torch.stack([terms[name][part.mask].sum() for name in _TERMS])
            totals.add_(sums.detach())
            return terms["loss"][part.mask].sum() / tokens

        self.optimizer_step(batch, minibatch, loss_of)
        return dict(zip(_TERMS, self.accelerator.reduce(totals, "sum") / tokens, strict=True))

    def terms(self, batch: ScoredBatch) -> dict[str, Tensor]:
        """Each token's loss, and what is logged beside it."""
        args, tokens = self.args, batch.for_loss()
        log_ratio = tokens.log_probs - tokens.old_log_probs
        policy_loss, policy_clipped = clipped_policy_loss(log_ratio, tokens.advantages, args.cliprange, args.cliprange)
        if self.objective.loss:
            policy_loss = self.objective.token_losses(tokens)
        if self.corrects_sampler:
            policy_loss = policy_loss * self.sampler_weights(batch)
        value_loss, value_clipped = clipped_value_loss(
            batch.values, batch.old_values, batch.returns, args.cliprange_value
        )
        return {
            "loss": policy_loss + args.vf_coef * value_loss,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "clip_ratio/policy": policy_clipped,
            "clip_ratio/value": value_clipped,
            "approx_kl": kl_estimate(tokens.old_log_probs, tokens.log_probs, "k3"),
            "entropy": tokens.entropy,
        }

    def _record_batch(self, batch: Batch) -> None:
        self.monitor.observe_sampler_gap(batch)
        mask, kl = batch.mask, self._kl(batch)
        self.record(
            explained_variance=explained_variance(batch.old_values, batch.returns, mask),
            value_mean=masked_mean(batch.old_values, mask),
            return_mean=masked_mean(batch.returns, mask),
            untrained_ratio=(~mask.any(-1)).float().mean(),
        )
        self.record_sampler_ratios(batch)
        if self.kl_coef:
            self.record(kl=masked_mean(kl, mask), kl_per_reply=_per_reply(kl, mask), kl_coef=self.kl_coef)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "kl_coef": self.kl_coef}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.kl_coef = state["kl_coef"]

    def take_new_settings(self, branch: Branch) -> None:
        super().take_new_settings(branch)
        if branch.changes("trainer.kl_coef"):
            self.kl_coef = self.args.kl_coef

    def _kl(self, batch: Batch) -> Tensor:
        if batch.old_log_probs is None or batch.ref_log_probs is None:
            return torch.zeros_like(batch.old_values)
        return kl_estimate(batch.old_log_probs, batch.ref_log_probs, self.args.kl_estimator)


def _per_reply(values: Tensor, mask: Tensor) -> float:
    return float(values[mask].sum() / mask.any(-1).sum().clamp(min=1))


def _in_float32(rewards: Tensor) -> Tensor:
    """A critic predicts the rewards themselves, so they can't be centred for it."""
    scores = rewards[~rewards.isnan()].tolist() or [0.0]
    if abs(scores[0]) > 1e4 and 0 < (spread := max(scores) - min(scores)) < 1e-5 * abs(scores[0]):
        raise UserError(
            f"The rewards lie within {spread:.3g} of {max(scores):.9g}, which is too close for a critic to tell "
            "apart. Set reward.NAME.normalize=measured."
        )
    return rewards.float()
