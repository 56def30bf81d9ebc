"""One optimizer step's gradients from packs, with TRL's own loss.

TRL cuts a step into slices of `per_device_train_batch_size` rows, and some losses and most metrics depend on that
cut. We keep it for the loss, and use another for the model. A slice's loss is a sum over its rows, so a pack's
share of the gradient comes from the slice's loss with only that pack's rows attached to the graph.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from trl import GRPOTrainer

from exp.algos.trl_bridge.passes import Passes, ScoredRows
from exp.algos.trl_bridge.scoring import Slice, padded, rows_of
from exp.rollout.packing import Tokens, by_prompt


class PackedUpdate:
    def __init__(self, trainer: GRPOTrainer, model: nn.Module, slices: Sequence[Slice], passes: Passes) -> None:
        self._trainer, self._model, self._slices, self._passes = trainer, model, slices, passes
        self._rows: list[Tokens] = []
        self._rows_of_slice: list[range] = []
        for rows in map(rows_of, slices):
            self._rows_of_slice.append(range(len(self._rows), len(self._rows) + len(rows)))
            self._rows += rows
        has_candidates = "sampling_mask" in slices[0]  # vLLM's, with top-k or top-p
        self._candidates = _candidates(slices) if has_candidates else None

    def run(self) -> Tensor:
        """Accumulate the gradients, log TRL's metrics, and return the step's loss."""
        idle = self._rows_without_signal()
        scores = self._passes.score(self._model, self._rows, idle, self._candidates)
        scores |= self._backward(sorted(set(range(len(self._rows))) - set(idle)))
        losses = []
        with torch.no_grad():
            for index in range(len(self._slices)):
                self._trainer.accelerator.gradient_state._set_sync_gradients(index == len(self._slices) - 1)
                losses.append(self._loss(self._trainer, index, scores))
        return torch.stack(losses).sum()

    def _rows_without_signal(self) -> list[int]:
        """Rows of groups whose gradient is exactly zero. They are still scored, for the metrics."""
        if self._trainer.beta != 0 or self._trainer._entropy_bonus_enabled:
            return []
        moves = torch.cat([piece["advantages"] != 0 for piece in self._slices]).tolist()
        groups = by_prompt(row.prompt_ids for row in self._rows)
        return [row for group in groups if not any(moves[row] for row in group) for row in group]

    def _backward(self, chosen: list[int]) -> ScoredRows:
        solitary = _solitary_copy(self._trainer)

        def loss_of(live: ScoredRows) -> Tensor | float:
            touched = [i for i, rows in enumerate(self._rows_of_slice) if not live.keys().isdisjoint(rows)]
            return sum(self._loss(solitary, index, live) for index in touched)

        return self._passes.backward(self._model, self._rows, chosen, loss_of, self._candidates)

    def _loss(self, trainer: GRPOTrainer, index: int, scores: ScoredRows) -> Tensor:
        piece = self._slices[index]
        mine = [scores.get(row) for row in self._rows_of_slice[index]]
        log_probs = padded((s.log_probs if s else None for s in mine), piece["completion_ids"])
        entropy = padded((s.entropy if s else None for s in mine), piece["completion_ids"])
        if not trainer._entropy_bonus_enabled:
            entropy = entropy.detach()  # spares the head a backward pass of zeros
        trainer._get_per_token_logps_and_entropies = lambda *_, **__: (log_probs, entropy, None)
        try:
            return trainer._compute_loss(self._model, piece)
        finally:
            del trainer._get_per_token_logps_and_entropies


def _solitary_copy(trainer: GRPOTrainer) -> GRPOTrainer:
    """A trainer that computes the same loss, but talks to no other rank and whose metrics and state are thrown away."""
    solitary = copy.copy(trainer)
    solitary._metrics = defaultdict(lambda: defaultdict(list))
    solitary.accelerator = SimpleNamespace(
        gather=lambda tensor: tensor,
        reduce=lambda tensor, reduction: tensor,
        sync_gradients=False,
        num_processes=trainer.accelerator.num_processes,
        device=trainer.accelerator.device,
    )
    return solitary


def _candidates(slices: Sequence[Slice]) -> list[Tensor]:
    """[tokens, k] for each row, with one k for all."""
    most = max(piece["sampling_mask"].shape[-1] for piece in slices)
    widened = (
        nn.functional.pad(p["sampling_mask"], (0, most - p["sampling_mask"].shape[-1]), value=-1) for p in slices
    )
    return [row for mask in widened for row in mask]
