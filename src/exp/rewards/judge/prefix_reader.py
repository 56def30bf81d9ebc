"""Reads one question after another, and keeps the keys and values of what they begin with."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

_SHORTEST_PIECE = 48  # tokens; a shorter one saves less than its own pass costs


class PrefixReader:
    """A question's own cuts decide its passes, kept or not, so no rounding depends on the other questions."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._caches: dict[tuple[tuple[int, ...], ...], Any] = {}  # by the pieces that each has read

    def last_logits(self, ids: Sequence[int], cuts: Sequence[int]) -> Tensor:
        """`cuts` are the lengths, in rising order, of the prefixes that later questions may share."""
        pieces: tuple[tuple[int, ...], ...] = ()
        cache, start, used = None, 0, {}
        for cut in cuts:
            if start + _SHORTEST_PIECE <= cut < len(ids):
                pieces, start = (*pieces, tuple(ids[start:cut])), cut
                kept = self._caches.get(pieces)
                cache = used[pieces] = self._read(pieces[-1], cache, True).past_key_values if kept is None else kept
        self._caches = used
        return self._read(ids[start:], cache, cache is not None).logits[0, -1]

    def _read(self, ids: Sequence[int], cache: Any, use_cache: bool) -> Any:
        inputs = torch.tensor([ids], device=self._model.device)
        past = {} if cache is None else {"past_key_values": copy.deepcopy(cache)}  # the model extends it in place
        return self._model(input_ids=inputs, use_cache=use_cache, logits_to_keep=1, **past)
