"""The scorer's passes over any number of rows, in step with the other ranks."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from unittest import mock

import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn
from trl.trainer import utils

from exp.rollout.packing import Tokens, plan_packs, plan_padded
from exp.rollout.scorer import TokenScores, packed, score_packed, score_padded

ScoredRows = dict[int, TokenScores]  # by index

_CPU_VOCABULARY_CHUNK = 1024
_FILLER = Tokens((0, 0), (0,))  # scored in place of a pack that only other ranks have


@dataclass(frozen=True)
class Passes:
    accelerator: Accelerator
    budget: int
    packs: bool = False
    plain_head_temperature: float | None = None  # set for a model that TRL's fused head gets wrong

    @torch.no_grad()
    def score(
        self,
        model: nn.Module,
        rows: Sequence[Tokens],
        chosen: Iterable[int],
        candidates: Sequence[Tensor] | None = None,
    ) -> ScoredRows:
        scores: ScoredRows = {}
        with self._ready(model):
            for pack in self._plan(rows, chosen):
                scores.update(zip(pack, self._forward(model, rows, pack, candidates), strict=False))
        return scores

    def backward(
        self,
        model: nn.Module,
        rows: Sequence[Tokens],
        chosen: Iterable[int],
        loss_of: Callable[[ScoredRows], Tensor | float],
        candidates: Sequence[Tensor] | None = None,
    ) -> ScoredRows:
        """Accumulate one optimizer step's gradients. `loss_of` gives the part of the loss that is due to some rows."""
        # One pass at least: Adam treats a gradient of zero differently from none, and DeepSpeed steps in backward.
        packs = self._plan(rows, chosen, at_least=1)
        accelerator, results = self.accelerator, ScoredRows()
        deepspeed = accelerator.distributed_type == DistributedType.DEEPSPEED
        for number, pack in enumerate(packs, 1):
            last = number == len(packs)
            accelerator.gradient_state._set_sync_gradients(last)
            with self._ready(model), nullcontext() if last or deepspeed else accelerator.no_sync(model):
                scored = self._forward(model, rows, pack, candidates)
                live = dict(zip(pack, scored, strict=False))
                loss = _zero_from(scored[0]) + (loss_of(live) if live else 0)
                accelerator.backward(loss, **({"scale_wrt_gas": False} if deepspeed else {}))
            results |= {row: scores.detached() for row, scores in live.items()}
        return results

    def _ready(self, model: nn.Module) -> AbstractContextManager[None]:
        return packed(model) if self.packs else nullcontext()

    def _plan(self, rows: Sequence[Tokens], chosen: Iterable[int], at_least: int = 0) -> list[list[int]]:
        """Packs of the chosen rows, after enough empty ones that all ranks make equally many passes.

        Every pass is a collective under ZeRO, so a rank that made fewer would leave the others waiting.
        """
        chosen = [index for index in chosen if rows[index].completion_ids]
        plan = (plan_packs if self.packs else plan_padded)([rows[index] for index in chosen], self.budget)
        most = int(self.accelerator.gather(torch.tensor([len(plan)], device=self.accelerator.device)).max())
        return [[] for _ in range(max(most, at_least) - len(plan))] + [[chosen[i] for i in pack] for pack in plan]

    def _forward(
        self, model: nn.Module, rows: Sequence[Tokens], pack: list[int], candidates: Sequence[Tensor] | None
    ) -> list[TokenScores]:
        device, mine = self.accelerator.device, [rows[index] for index in pack] or [_FILLER]
        support = [candidates[i][: len(rows[i].completion_ids)] for i in pack] if candidates is not None else None
        # TRL's head makes several temporaries of each chunk of logits. On a CPU, small ones stay in the cache.
        chunk = _CPU_VOCABULARY_CHUNK if device.type == "cpu" else utils._CHUNKED_LOGPROB_CHUNK_SIZE
        with self.accelerator.autocast(), mock.patch.object(utils, "_CHUNKED_LOGPROB_CHUNK_SIZE", chunk):
            if self.packs:
                return score_packed(model, mine, device, support)
            return score_padded(model, mine, device, self.plain_head_temperature)


def _zero_from(scores: TokenScores) -> Tensor:
    """Gives every trained weight a gradient, which the other ranks wait for."""
    return 0 * (scores.log_probs.sum() + (0 if scores.values is None else scores.values.sum()))
