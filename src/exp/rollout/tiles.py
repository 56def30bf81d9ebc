"""Attention over a prefix tree.

One mask over a whole tree would cost the square of its size. So the tree is cut into tiles, each a few
branches against their ancestors and themselves, and tiles of like shape run as one batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from exp.rollout.attention import Variant, attention, bias_from, is_fused, on_device
from exp.rollout.tree import PrefixTree, Visibility

_TILE_TOKENS = 128  # branches join a tile while it has no more nodes than this beyond those that all of them share
_CPU_TILE_TOKENS = 192  # a CPU's kernels skip little of what is hidden, so there a longer branch is cut
_MOST_PADDING = 1.3  # of a batch of tiles, as its area over theirs
_LEAST_AREA = 48**2  # a smaller tile costs less than the call that it would take
_MOST_SCORES = 2**19  # of one head in a batch, on a CPU, where they should stay in the cache
_MOST_KEPT_KEYS = 256  # with more, a CPU attends again in the backward pass, in place of keeping copies and scores


@dataclass(frozen=True)
class _Tile:
    queries: list[int]  # nodes
    keys: list[int]  # those, and all their ancestors
    trunk: int  # how many of the first keys are ancestors of every query

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.queries), len(self.keys)

    def joined(self, other: "_Tile") -> "_Tile | None":
        common = set(self.keys[: self.trunk]).intersection(other.keys[: other.trunk])
        keys = sorted({*self.keys, *other.keys})
        fits = len(keys) - len(common) <= _TILE_TOKENS
        return _Tile(self.queries + other.queries, keys, len(common)) if fits else None


class _Batch:
    """Tiles padded to one shape."""

    def __init__(self, tiles: list[_Tile], tree: PrefixTree, visibility: Visibility, row_of: dict[int, int]) -> None:
        self.tiles, self._visibility, device = tiles, visibility, visibility.ends.device
        self.queries = _padded([tile.queries for tile in tiles], device)  # [tiles, q]
        self.keys = _padded([tile.keys for tile in tiles], device)  # [tiles, k]
        self._query_rows = _padded([[row_of[node] for node in tile.queries] for tile in tiles], device)
        self._plainly_causal = all(tile.shape == (tree.positions[tile.keys[-1]] + 1,) * 2 for tile in tiles)
        self._biases: dict[int | None, Tensor] = {}  # by window: made once, for all layers

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scaling: float | None, variant: Variant) -> Tensor:
        window = variant.window if variant.window and variant.window < self.keys.shape[1] else None
        needs_bias = window or not (self._plainly_causal and is_fused(value, variant))
        bias = self._bias(window, value.dtype) if needs_bias else None

        def of_tiles(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            tiled = _take(query, self._query_rows), _take(key, self.keys), _take(value, self.keys)
            return attention(*tiled, bias, scaling, variant).transpose(1, 2).flatten(0, 1)

        if query.is_cpu and torch.is_grad_enabled() and self.keys.shape[1] > _MOST_KEPT_KEYS:
            return checkpoint(of_tiles, query, key, value, use_reentrant=False, preserve_rng_state=False)
        return of_tiles(query, key, value)

    def _bias(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._biases:
            visible = self._visibility.sees(self.queries[:, :, None], self.keys[:, None, :], window)
            widths = on_device([tile.shape[1] for tile in self.tiles], self.keys.device)
            is_real = torch.arange(self.keys.shape[1], device=self.keys.device) < widths[:, None, None]
            self._biases[window] = bias_from(visible & is_real, dtype)[:, None]
        return self._biases[window]


class TiledLayout:
    """Takes keys and values for all nodes, and queries for those that are `computed`: by default, all."""

    def __init__(self, tree: PrefixTree, device: torch.device, computed: Sequence[int] | None = None) -> None:
        nodes = range(len(tree)) if computed is None else computed
        row_of, on_cpu = {node: row for row, node in enumerate(nodes)}, device.type == "cpu"
        tiles = _join(_branch_tile(branch, tree) for branch in _branches(tree, nodes, on_cpu))
        visibility = Visibility.of(tree, device)
        self._batches = [_Batch(alike, tree, visibility, row_of) for alike in _by_shape(tiles, on_cpu)]
        outputs = self._find_outputs()
        self._output_rows = on_device([outputs[node] for node in nodes], device)

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None, variant: Variant
    ) -> Tensor:
        outputs = torch.cat([batch.attend(query, key, value, scaling, variant) for batch in self._batches])
        return outputs.index_select(0, self._output_rows)

    def _find_outputs(self) -> dict[int, int]:
        rows: dict[int, int] = {}
        start = 0
        for batch in self._batches:
            for tile in batch.tiles:
                rows |= {node: row for row, node in enumerate(tile.queries, start)}
                start += batch.queries.shape[1]
        return rows


def _branches(tree: PrefixTree, nodes: Sequence[int], on_cpu: bool) -> list[list[int]]:
    """Runs of nodes, of which each is the child of the one before."""
    branches: list[list[int]] = []
    for node in nodes:
        if not branches or branches[-1][-1] != tree.parents[node] or (on_cpu and len(branches[-1]) == _CPU_TILE_TOKENS):
            branches.append([])
        branches[-1].append(node)
    return branches


def _branch_tile(branch: list[int], tree: PrefixTree) -> _Tile:
    ancestors, node = [], branch[0]
    while (node := tree.parents[node]) >= 0:
        ancestors.append(node)
    return _Tile(branch, ancestors[::-1] + branch, len(ancestors))


def _join(tiles: Iterator[_Tile]) -> list[_Tile]:
    result = [next(tiles)]
    for tile in tiles:
        if joined := result[-1].joined(tile):
            result[-1] = joined
        else:
            result.append(tile)
    return result


def _by_shape(tiles: list[_Tile], on_cpu: bool) -> list[list[_Tile]]:
    batches: list[list[_Tile]] = []
    for tile in sorted(tiles, key=lambda tile: tile.shape[::-1]):
        if not batches or not _are_alike([*batches[-1], tile], on_cpu):
            batches.append([])
        batches[-1].append(tile)
    return batches


def _are_alike(tiles: list[_Tile], on_cpu: bool) -> bool:
    heights, widths = zip(*(tile.shape for tile in tiles), strict=True)
    padded = len(tiles) * max(heights) * max(widths)
    area = sum(max(height * width, _LEAST_AREA) for height, width in zip(heights, widths, strict=True))
    return padded <= _MOST_PADDING * area and not (on_cpu and padded > _MOST_SCORES)


def _padded(rows: list[list[int]], device: torch.device) -> Tensor:
    """By repeating the last token: a query must see something, or its NaN reaches the gradients."""
    width = max(map(len, rows))
    return on_device([row + row[-1:] * (width - len(row)) for row in rows], device)


def _take(states: Tensor, tokens: Tensor) -> Tensor:
    """[tokens, heads, dim] -> [tiles, heads, length, dim]"""
    return states.index_select(0, tokens.flatten()).unflatten(0, tokens.shape).transpose(1, 2)
