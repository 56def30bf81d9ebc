"""Which tokens of a pack each of them may attend to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from exp.rollout.attention import on_device


@dataclass(frozen=True)
class Visibility:
    """A token sees a range of its prefix, and its own span from a start up to itself. Each field is [tokens]."""

    prefix_start: Tensor
    prefix_stop: Tensor
    own_start: Tensor

    @classmethod
    def of(cls, prefixes: Sequence[int], branches: Sequence[Sequence[int]], device: torch.device) -> "Visibility":
        """For tokens in this order: every prefix, then the branches of each prefix."""
        spans, start = [(0, 0, length) for length in prefixes], 0
        for prefix, lengths in zip(prefixes, branches, strict=True):
            spans += [(start, start + prefix, length) for length in lengths]
            start += prefix
        prefix_starts, prefix_stops, sizes = torch.tensor(spans).T
        bounds = prefix_starts, prefix_stops, sizes.cumsum(0) - sizes
        return cls(*(on_device(bound.repeat_interleave(sizes), device) for bound in bounds))

    @property
    def device(self) -> torch.device:
        return self.own_start.device

    def within(self, window: int | None) -> "Visibility":
        """A branch follows on from its prefix, so a window that it doesn't fill reaches back into that."""
        if window is None:
            return self
        first = torch.arange(len(self.own_start), device=self.device) - window + 1
        prefix_start = torch.maximum(self.prefix_start, self.prefix_stop - (self.own_start - first))
        return replace(self, prefix_start=prefix_start, own_start=torch.maximum(self.own_start, first))

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        in_prefix = (key >= self.prefix_start[query]) & (key < self.prefix_stop[query])
        return in_prefix | ((key >= self.own_start[query]) & (key <= query))
