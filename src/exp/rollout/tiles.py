"""Attention over shared prefixes and the branches that continue them.

One mask over a whole pack would cost the square of its length. So the pack is cut into tiles, each a few
branches against their prefix and themselves, and tiles of like shape run as one batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

_TILE_TOKENS = 128  # branches join a tile up to this length; a longer one is a tile by itself
_MOST_PADDING = 1.3  # of a batch of tiles, as its area over theirs


@dataclass(frozen=True)
class _Tile:
    prefix: range  # tokens that every query sees; empty when the tile is a prefix itself
    spans: tuple[range, ...]  # the queries, each span causal within itself

    @property
    def queries(self) -> list[int]:
        return [token for span in self.spans for token in span]

    @property
    def shape(self) -> tuple[int, int]:
        length = sum(map(len, self.spans))
        return length, len(self.prefix) + length


class _Batch:
    """Tiles padded to one shape."""

    def __init__(self, tiles: list[_Tile], device: torch.device) -> None:
        self.tiles = tiles
        self.queries = _padded([tile.queries for tile in tiles], device)  # [tiles, q]
        self.keys = _padded([[*tile.prefix, *tile.queries] for tile in tiles], device)  # [tiles, k]
        self._plainly_causal = all(not tile.prefix and len(tile.spans) == 1 for tile in tiles)
        self._bias: Tensor | None = None  # made once, for all layers

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        query, key, value = _take(query, self.queries), _take(key, self.keys), _take(value, self.keys)
        if self._bias is None and not self._plainly_causal:
            self._bias = self._make_bias(value.dtype)
        bias = self._bias
        if query.is_cuda:  # where the only fused kernel that takes any mask, dtype and GPU takes no shared heads
            key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
        output = scaled_dot_product_attention(
            query, key, value, bias, is_causal=bias is None, scale=scaling, enable_gqa=query.shape[1] != key.shape[1]
        )
        return output.transpose(1, 2).flatten(0, 1)

    def _make_bias(self, dtype: torch.dtype) -> Tensor:
        shape = (len(self.tiles), 1, self.queries.shape[1], self.keys.shape[1])
        bias = torch.full(shape, -torch.inf, dtype=dtype, device=self.keys.device)
        for square, tile in zip(bias[:, 0], self.tiles, strict=True):
            square[:, : len(tile.prefix)] = 0
            square[tile.shape[0] :, 0] = 0  # padding must see something, or its NaN reaches the gradients
            own, start = square[:, len(tile.prefix) :], 0
            for span in tile.spans:
                own[start : start + len(span), start : start + len(span)].triu_(1)
                start += len(span)
        return bias


class TiledLayout:
    """For tokens in this order: every prefix, then the branches of each prefix."""

    def __init__(self, prefixes: Sequence[int], branches: Sequence[Sequence[int]], device: torch.device) -> None:
        self.prefix_tokens = sum(prefixes)
        prefix_spans = _spans(prefixes, 0)
        prefix_tiles = [_Tile(range(0), (span,)) for span in prefix_spans if span]
        branch_tiles, start = [], self.prefix_tokens
        for prefix, lengths in zip(prefix_spans, branches, strict=True):
            branch_tiles += _cut(prefix, _spans(lengths, start))
            start += sum(lengths)
        self._batches = [_Batch(tiles, device) for kind in (prefix_tiles, branch_tiles) for tiles in _by_shape(kind)]
        self._output_rows = self._find_outputs(start).to(device)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        outputs = torch.cat([batch.attend(query, key, value, scaling) for batch in self._batches])
        return outputs.index_select(0, self._output_rows)

    def _find_outputs(self, tokens: int) -> Tensor:
        rows, start = torch.empty(tokens, dtype=torch.long), 0
        for batch in self._batches:
            for tile in batch.tiles:
                rows[tile.queries] = torch.arange(start, start + tile.shape[0])
                start += batch.queries.shape[1]
        return rows


def _spans(lengths: Sequence[int], start: int) -> list[range]:
    spans = []
    for length in lengths:
        spans.append(range(start, start + length))
        start += length
    return spans


def _cut(prefix: range, branches: list[range]) -> list[_Tile]:
    runs: list[list[range]] = []
    for branch in branches:
        if not runs or branch.stop - runs[-1][0].start > _TILE_TOKENS:
            runs.append([])
        runs[-1].append(branch)
    return [_Tile(prefix, tuple(run)) for run in runs]


def _by_shape(tiles: list[_Tile]) -> list[list[_Tile]]:
    batches: list[list[_Tile]] = []
    for tile in sorted(tiles, key=lambda tile: tile.shape[::-1]):
        if not batches or _padding([*batches[-1], tile]) > _MOST_PADDING:
            batches.append([])
        batches[-1].append(tile)
    return batches


def _padding(tiles: list[_Tile]) -> float:
    heights, widths = zip(*(tile.shape for tile in tiles), strict=True)
    return len(tiles) * max(heights) * max(widths) / sum(h * w for h, w in zip(heights, widths, strict=True))


def _padded(rows: list[list[int]], device: torch.device) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [0] * (width - len(row)) for row in rows], device=device)


def _take(states: Tensor, tokens: Tensor) -> Tensor:
    """[tokens, heads, dim] -> [tiles, heads, length, dim]"""
    return states.index_select(0, tokens.flatten()).unflatten(0, tokens.shape).transpose(1, 2)
