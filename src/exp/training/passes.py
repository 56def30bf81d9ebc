"""The model's forward and backward passes over any number of replies, in step with the other ranks."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl import GRPOConfig

from exp.models.sharding import accumulating
from exp.private import attention_kernel
from exp.progress import made_progress
from exp.rollout.cpu_head import quick_head
from exp.rollout.packing import Tokens, plan_packs, plan_padded
from exp.rollout.scorer import TokenScores, packed, score_packed, score_padded

ScoredRows = dict[int, TokenScores]  # by index

_FILLER = Tokens((0, 0), (0,))  # scored in place of a pack that only other ranks have


@dataclass(frozen=True)
class Passes:
    accelerator: Accelerator
    budget: int  # tokens in a pass
    packs: bool = False  # set once the self-check has shown that the model takes them
    plain_head_temperature: float | None = None  # set for a model that TRL's fused head gets wrong
    micro_batch: int | None = None  # replies in a padded pass, if not as many as the budget allows
    pad_to: int = 1  # a multiple of which a padded pass is long
    balances_experts: bool = False
    call_model: Callable[..., Any] | None = None  # in place of `model(**inputs)`, to add to its output

    @classmethod
    def for_training(cls, accelerator: Accelerator, budget: int, args: GRPOConfig, model: PreTrainedModel) -> "Passes":
        multiple = args.pad_to_multiple_of
        if multiple == "auto":  # which it stays only on GPUs whose attention plans anew for each shape
            multiple = 128 if attention_kernel(model.config) == "sdpa" else None
        return cls(accelerator, budget, micro_batch=args.per_device_train_batch_size, pad_to=multiple or 1)

    @property
    def no_scores(self) -> TokenScores:
        """Those of a reply that has no tokens to score."""
        return TokenScores(torch.zeros(0, device=self.accelerator.device), None)

    @torch.no_grad()
    def score(self, model: nn.Module, rows: Sequence[Tokens], chosen: Iterable[int] | None = None) -> ScoredRows:
        scores: ScoredRows = {}
        with self._packing(model):
            for pack in self._plan(rows, range(len(rows)) if chosen is None else chosen):
                scores.update(zip(pack, self.forward(model, [rows[index] for index in pack]), strict=False))
        return scores

    def backward(
        self,
        model: nn.Module,
        rows: Sequence[Tokens],
        chosen: Iterable[int],
        loss_of: Callable[[ScoredRows], Tensor],
        **options: Any,
    ) -> ScoredRows:
        """Accumulate one optimizer step's gradients. `loss_of` gives the part of the loss that is due to some rows."""
        results = ScoredRows()

        def loss_of_pack(pack: list[int]) -> Tensor:
            scored = self.forward(model, [rows[index] for index in pack])
            live = dict(zip(pack, scored, strict=False))
            results.update({row: scores.detached() for row, scores in live.items()})
            return _zero_from(scored[0]) + (loss_of(live) if live else 0)

        # One pass at least: Adam treats a gradient of zero differently from none, and DeepSpeed steps in backward.
        self.accumulate(
            model, [partial(loss_of_pack, pack) for pack in self._plan(rows, chosen, at_least=1)], **options
        )
        return results

    def accumulate(self, model: nn.Module, losses: Sequence[Callable[[], Tensor]], **options: Any) -> None:
        """A backward pass for each loss. The ranks average their gradients in the last."""
        for number, loss in enumerate(losses, 1):
            with self._packing(model), accumulating(self.accelerator, model, is_last=number == len(losses)) as needed:
                self.accelerator.backward(loss(), **options, **needed)
            made_progress()

    def forward(self, model: nn.Module, rows: Sequence[Tokens]) -> list[TokenScores]:
        """An episode's calls are scored as sequences of their own, and their scores joined again."""
        each = [row.sequences() for row in rows or [_FILLER]]
        scores = iter(self._score_sequences(model, [sequence for sequences in each for sequence in sequences]))
        return [TokenScores.joined(list(islice(scores, len(sequences)))) for sequences in each]

    def _score_sequences(self, model: nn.Module, rows: Sequence[Tokens]) -> list[TokenScores]:
        made_progress()
        device = self.accelerator.device
        call = partial(self.call_model, model) if self.call_model else model
        with self.accelerator.autocast(), quick_head(device):
            if self.packs:
                return score_packed(call, rows, device, self.balances_experts)
            head = self.plain_head_temperature
            return score_padded(call, rows, device, head, self.pad_to, self.balances_experts)

    def _packing(self, model: nn.Module) -> AbstractContextManager[None]:
        return packed(model) if self.packs else nullcontext()

    def _plan(self, rows: Sequence[Tokens], chosen: Iterable[int], at_least: int = 0) -> list[list[int]]:
        """Packs of the chosen rows, after enough empty ones that all ranks make equally many passes.

        Every pass is a collective under ZeRO, so a rank that made fewer would leave the others waiting.
        """
        chosen = list(chosen)
        if self.micro_batch and (self.balances_experts or not self.packs):  # that loss is a micro-batch's
            plan = [chosen[start : start + self.micro_batch] for start in range(0, len(chosen), self.micro_batch)]
        else:
            chosen = [index for index in chosen if rows[index].completion_ids]
            places = (plan_packs if self.packs else plan_padded)([rows[index] for index in chosen], self.budget)
            plan = [[chosen[place] for place in pack] for pack in places]
        most = int(self.accelerator.gather(torch.tensor([len(plan)], device=self.accelerator.device)).max())
        return [[] for _ in range(max(most, at_least) - len(plan))] + plan


def _zero_from(scores: TokenScores) -> Tensor:
    """Gives every trained weight a gradient, which the other ranks wait for."""
    others = (part.sum() for part in (scores.values, scores.divergence) if part is not None)
    return 0 * sum(others, scores.log_probs.sum())
