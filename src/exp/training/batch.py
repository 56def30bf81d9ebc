"""The value that a step hands from stage to stage."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor, nn

from exp.objectives.losses import LossBatch
from exp.rollout.packing import Tokens
from exp.rollout.record import Rollout
from exp.rollout.scorer import TokenScores

_PER_REPLY = ("was_cut", "mean_length", "rewards", "each_reward", "weights", "entropy_weights", "balancing_loss")
_UNSET: Any = None  # until the stage that fills it in


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Scored replies, and what the algorithm has worked out for them. Tensors are [replies, tokens] unless noted."""

    rows: list[Tokens]
    mask: Tensor  # the tokens to learn from: those that the policy wrote
    was_cut: Tensor  # [replies], at the length limit
    sampler_log_probs: Tensor  # NaN where the sampler gave none
    mean_length: Tensor  # [replies]: over the batch that each was sampled in
    rewards: Tensor  # [replies]: the weighted sum, or NaN for a reply that has none
    each_reward: Tensor  # [replies, rewards]
    # From `add_log_probs`
    old_log_probs: Tensor | None = None  # None while the policy is still the one that sampled
    ref_log_probs: Tensor | None = None  # None without a reference
    old_values: Tensor = _UNSET  # PPO's
    # From `add_advantages`
    advantages: Tensor = _UNSET
    returns: Tensor = _UNSET  # PPO's
    # From `add_weights`
    kept: Tensor = _UNSET  # the tokens of `mask` whose policy loss counts
    weights: Tensor = _UNSET  # [replies]: of each reply's summed losses in the step's loss
    entropy_weights: Tensor = _UNSET  # [replies]: of each reply's summed entropies in the step's loss

    @classmethod
    def of(cls, rollouts: Sequence[Rollout], rewards: Tensor, without_cut: bool = False) -> "Batch":
        """`rewards` has a row for each rollout: its total, and then each reward's score.

        `without_cut` leaves the replies that were cut in their groups, but with no tokens to learn from.
        """
        device = rewards.device
        was_cut = [rollout.stop == "length" for rollout in rollouts]
        lengths = [
            0 if cut and without_cut else len(r.completion_ids) for r, cut in zip(rollouts, was_cut, strict=True)
        ]
        width = max(1, *lengths)

        def table(values_of: Callable[[Rollout], Sequence[Any] | None], blank: Any) -> Tensor:
            rows = ((values_of(rollout) or ())[:n] for rollout, n in zip(rollouts, lengths, strict=True))
            return torch.tensor([[*row, *[blank] * (width - len(row))] for row in rows], device=device)

        return cls(
            rows=[
                replace(Tokens.of(r), completion_ids=r.completion_ids[:n])
                for r, n in zip(rollouts, lengths, strict=True)
            ],
            mask=(mask := table(lambda rollout: rollout.own_tokens, False)),
            was_cut=torch.tensor(was_cut, device=device),
            sampler_log_probs=table(lambda rollout: rollout.log_probs, math.nan),
            mean_length=(mask.sum() / len(mask)).expand(len(mask)),
            rewards=rewards[:, 0],
            each_reward=rewards[:, 1:],
        )

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, replies: Iterable[int]) -> "Batch":
        chosen = list(replies)
        rows, index = [self.rows[reply] for reply in chosen], torch.tensor(chosen, device=self.mask.device)
        width = max(1, *(len(row.completion_ids) for row in rows))
        tensors = {name: t[index] if name in _PER_REPLY else t[index, :width] for name, t in self._tensors().items()}
        return replace(self, rows=rows, **tensors)

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        width = max(batch.mask.shape[1] for batch in batches)
        parts = [batch._widened(width) for batch in batches]
        tensors = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return replace(batches[0], rows=[row for batch in batches for row in batch.rows], **tensors)

    def of_all_ranks(self, accelerator: Accelerator) -> "Batch":
        width = int(accelerator.gather(torch.tensor([self.mask.shape[1]], device=self.mask.device)).max())
        tensors = {name: accelerator.gather(t.double()).to(t.dtype) for name, t in self._widened(width).items()}
        return replace(self, rows=gather_object(self.rows), **tensors)

    def scored(self, scores: Mapping[int, TokenScores]) -> "ScoredBatch":
        """These replies alone, with what a pass of the policy has said of them."""
        batch, found = self.select(scores), list(scores.values())
        now: dict[str, Any] = {
            part: padded((getattr(one, part) for one in found), batch.mask).where(batch.mask, 0)
            for part in ("log_probs", "entropy", "values", "divergence")
        }
        zero = now["log_probs"].new_zeros(())
        now["balancing_loss"] = torch.stack([zero if s.balancing_loss is None else s.balancing_loss for s in found])
        now["old_log_probs"] = now["log_probs"].detach() if batch.old_log_probs is None else batch.old_log_probs
        return ScoredBatch(**vars(batch) | now)

    def column(self, scores: Mapping[int, TokenScores], part: str = "log_probs") -> Tensor:
        """One part of the scores of all replies."""
        rows = (getattr(scores[reply], part) if reply in scores else None for reply in range(len(self)))
        return padded(rows, self.mask).where(self.mask, 0)

    def _tensors(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _widened(self, width: int) -> dict[str, Any]:
        padding = (0, width - self.mask.shape[1])
        return {name: t if name in _PER_REPLY else nn.functional.pad(t, padding) for name, t in self._tensors().items()}


@dataclass(frozen=True, kw_only=True)
class ScoredBatch(Batch):
    """Replies that the policy has just read, in a pass of the update. Losses are computed from this."""

    old_log_probs: Tensor = field()
    log_probs: Tensor
    entropy: Tensor
    values: Tensor  # the critic's, or zeros
    divergence: Tensor  # from a teacher's distribution, or zeros
    balancing_loss: Tensor  # [replies]: the experts', of the pass that each was in

    def for_loss(self) -> LossBatch:
        """Without a reference, `ref_log_probs` is None."""
        old, ref = self.old_log_probs, self.ref_log_probs
        return LossBatch(self.log_probs, old, ref, self.entropy, self.advantages.where(self.mask, 0), self.mask)  # type: ignore[arg-type]


def own_share(of_all_ranks: Tensor, accelerator: Accelerator) -> Tensor:
    """This rank's rows."""
    return of_all_ranks.chunk(accelerator.num_processes)[accelerator.process_index]


def padded(rows: Iterable[Tensor | None], like: Tensor) -> Tensor:
    """Rows of any lengths as one float tensor as wide as `like`, with zeros elsewhere."""
    empty = like.new_zeros(0, dtype=torch.float32)
    values = [empty if row is None else row.float() for row in rows]
    return torch.stack([nn.functional.pad(row, (0, like.shape[1] - len(row))) for row in values])
