"""Sampling on the model's own cache, for recurrent and linear-attention layers, whose state our layouts can't hold.

Each prompt is still computed once, and finished rows are dropped. But no waiting row takes their place.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from exp.rollout.attention import on_device
from exp.rollout.burst import ActiveSequence, Burst, Group, prompt_groups, start_sequences
from exp.rollout.decode import without_gradients
from exp.rollout.packing import left_padded
from exp.rollout.record import Request, Rollout
from exp.rollout.settings import Sampling, Stopper


def decode_on_own_cache(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    requests: Sequence[Request],
    sampling: Sampling,
    max_rows: int,
    steps: int = 1,
    may_pad: bool = True,
) -> list[Rollout]:
    """`steps` is the length of a burst."""
    stopper = Stopper(tokenizer, sampling)
    rows = start_sequences(requests)
    with without_gradients(model):
        for groups in _batches(rows, max_rows, may_pad):
            _complete(model, groups, sampling, stopper, steps)
    return [stopper.finish(request, row.tokens, row.log_probs) for request, row in zip(requests, rows, strict=True)]


def _complete(model: PreTrainedModel, groups: list[Group], sampling: Sampling, stopper: Stopper, steps: int) -> None:
    rows, device = [row for group in groups for row in group], model.device
    ends = on_device(sorted(sampling.end_ids), device)
    sources = [index for index, group in enumerate(groups) for _ in group]  # each row's place in the cache
    state = _State(model, [group[0].prompt for group in groups])
    burst = Burst(rows, 1, sampling, ends)
    burst.advance(state.logits[on_device(sources, device)])
    burst.append_to(rows, stopper)
    while live := [row for row in rows if not row.is_over]:
        state.keep([source for source, row in zip(sources, rows, strict=True) if not row.is_over])
        rows, sources, burst = live, list(range(len(live))), Burst(live, steps, sampling, ends)
        for _ in range(burst.steps):
            burst.advance(state.feed(burst.tokens[:, None], burst.positions[:, None]))
        burst.append_to(rows, stopper)


class _State:
    """The model's cache for some rows, padded on the left."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[tuple[int, ...]]) -> None:
        self._model = model
        self._cache: Any = None
        ids, self._mask = left_padded(prompts, model.device)
        self.logits = self._forward(ids, (self._mask.cumsum(-1) - 1).clamp(min=0))

    def feed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        self._mask = pad(self._mask, (0, 1), value=1)
        return self._forward(tokens, positions)

    def keep(self, rows: list[int]) -> None:
        """A row may be named several times."""
        if rows != list(range(len(self._mask))):
            index = on_device(rows, self._mask.device)
            self._cache.reorder_cache(index)
            self._mask = self._mask[index]

    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "attention_mask": self._mask, "position_ids": positions}
        output = self._model.forward(**inputs, cache=self._cache, use_cache=True, logits_to_keep=1)
        self._cache = output.cache
        return output.logits[:, -1].to(torch.float32)


def _batches(rows: Sequence[ActiveSequence], max_rows: int, may_pad: bool) -> Iterator[list[Group]]:
    batch: list[Group] = []
    for piece in prompt_groups(rows, max_rows):
        if batch and (not may_pad or sum(map(len, batch)) + len(piece) > max_rows):
            yield batch
            batch = []
        batch.append(piece)
    yield batch
