"""One step of PPO: judge every token of a batch of replies, then learn from them a few times over."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from exp.algos import maths
from exp.algos.ppo.arguments import PPOConfig
from exp.algos.task import Task
from exp.algos.trl_bridge.actor_critic import ActorCriticTrainer, Episodes
from exp.algos.trl_bridge.passes import ScoredRows
from exp.algos.trl_bridge.scoring import padded
from exp.models.critic import Critic
from exp.rollout.settings import derive_seed

_TERMS = ("loss", "policy_loss", "value_loss", "clip_ratio/policy", "clip_ratio/value", "approx_kl", "entropy")
_KL_SLACK = 1.5  # how far past `target_kl` the policy may move before the step ends


@dataclass(frozen=True)
class Targets:
    advantages: Tensor  # [replies, tokens]: how much better each token did than the critic expected
    returns: Tensor  # what the critic should have said


class PPOTrainer(ActorCriticTrainer):
    args: PPOConfig

    def __init__(self, policy: PreTrainedModel, critic: Critic, args: PPOConfig, task: Task) -> None:
        super().__init__(policy, critic, args, task)
        self.kl_coef = args.kl_coef

    def learn(self, episodes: Episodes) -> Tensor:
        kl = maths.kl_estimate(episodes.log_probs, episodes.reference_log_probs, self.args.kl_estimator)
        targets = self.targets(episodes, kl)
        self._record_batch(episodes, targets, kl)
        losses, minibatches = [], list(self.minibatches(len(episodes.rows)))
        # Momentum would move the weights on a minibatch with no tokens. Trainer needs one pass, though.
        for minibatch in [part for part in minibatches if episodes.mask[part].any()] or minibatches[:1]:
            means = self.update(episodes, targets, minibatch)
            losses.append(means.pop("loss"))
            self.record(**means)
            if self.args.target_kl and means["approx_kl"] > _KL_SLACK * self.args.target_kl:
                break
        self.record(optimizer_steps=len(losses))
        if self.args.adap_kl_ctrl and episodes.mask.any():
            seen, kl_per_reply = len(episodes.rows), _per_reply(kl, episodes.mask)
            self.kl_coef = maths.adapted_kl_coef(self.kl_coef, kl_per_reply, self.args.target, seen, self.args.horizon)
        return torch.stack(losses).mean()

    def targets(self, episodes: Episodes, kl: Tensor) -> Targets:
        args, mask = self.args, episodes.mask
        scores = episodes.scores - (args.missing_eos_penalty or 0) * episodes.was_cut
        rewards = maths.token_rewards(scores, kl, mask, self.kl_coef)
        if args.whiten_rewards:
            rewards = maths.whiten(rewards, mask, keep_mean=True)
        advantages = maths.gae(rewards, episodes.values, mask, args.gamma, args.lam)
        # Returns come from the advantages as they are, or the critic would learn a scale that changes every step.
        return Targets(advantages=maths.whiten(advantages, mask), returns=advantages + episodes.values)

    def minibatches(self, replies: int) -> Iterator[Tensor]:
        """Indices of replies, shuffled anew for each epoch, and the same on every rank."""
        generator = torch.Generator().manual_seed(derive_seed(self.args.seed, self.state.global_step, -1))
        for _ in range(self.args.num_ppo_epochs):
            yield from torch.randperm(replies, generator=generator).tensor_split(self.args.num_mini_batches)

    def update(self, episodes: Episodes, targets: Targets, minibatch: Tensor) -> dict[str, Tensor]:
        """One optimizer step. Returns the mean of each term over the minibatch's tokens."""
        tokens = episodes.mask[minibatch].sum().clamp(min=1)
        totals = torch.zeros(len(_TERMS), device=tokens.device)

        def loss_of(scored: ScoredRows) -> Tensor:
            terms = self.terms(episodes, targets, scored)
            totals.add_(torch.stack([terms[name].detach().sum() for name in _TERMS]))
            return terms["loss"].sum() / tokens

        self.descend(episodes.rows, minibatch, loss_of)
        return dict(zip(_TERMS, self.accelerator.reduce(totals, "sum") / tokens, strict=True))

    def terms(self, episodes: Episodes, targets: Targets, scored: ScoredRows) -> dict[str, Tensor]:
        """The loss and what is logged beside it, for each token that the policy wrote in the `scored` replies."""
        args, replies = self.args, list(scored)
        mask = episodes.mask[replies]
        log_probs, values, entropy = (
            padded((getattr(scores, part) for scores in scored.values()), mask)[mask]
            for part in ("log_probs", "values", "entropy")
        )
        old_log_probs, old_values, advantages, returns = (
            whole[replies][mask] for whole in (episodes.log_probs, episodes.values, targets.advantages, targets.returns)
        )
        policy_loss, policy_clipped = maths.clipped_policy_loss(
            log_probs - old_log_probs, advantages, args.cliprange, args.cliprange
        )
        value_loss, value_clipped = maths.clipped_value_loss(values, old_values, returns, args.cliprange_value)
        return {
            "loss": policy_loss + args.vf_coef * value_loss,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "clip_ratio/policy": policy_clipped,
            "clip_ratio/value": value_clipped,
            "approx_kl": maths.kl_estimate(old_log_probs, log_probs, "k3"),
            "entropy": entropy,
        }

    def _record_batch(self, episodes: Episodes, targets: Targets, kl: Tensor) -> None:
        mask = episodes.mask
        self.record(
            explained_variance=maths.explained_variance(episodes.values, targets.returns, mask),
            value_mean=maths.masked_mean(episodes.values, mask),
            return_mean=maths.masked_mean(targets.returns, mask),
            untrained_ratio=(~mask.any(-1)).float().mean(),
        )
        if self.kl_coef:
            self.record(kl=maths.masked_mean(kl, mask), kl_per_reply=_per_reply(kl, mask), kl_coef=self.kl_coef)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "kl_coef": self.kl_coef}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.kl_coef = state["kl_coef"]


def _per_reply(values: Tensor, mask: Tensor) -> float:
    return float(values[mask].sum() / mask.any(-1).sum().clamp(min=1))
