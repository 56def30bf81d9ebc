"""Sequences that begin alike, merged so that each distinct prefix is there once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count
from operator import ne

import torch
from torch import Tensor

from exp.rollout.attention import on_device


def shared_length(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    differences = compress(count(), map(ne, first, second))
    return next(differences, min(len(first), len(second)))


@dataclass(frozen=True)
class PrefixTree:
    """A node is a token with all that precedes it. They are numbered depth first, so a node's descendants follow it.

    For the sequences `abc`, `abd` and `e`:   ids        a b c d e
                                              positions  0 1 2 2 0
                                              ends       4 4 3 4 5
    """

    ids: list[int]
    positions: list[int]
    parents: list[int]  # -1 for a first token
    ends: list[int]  # the first node after each that is not its descendant
    paths: list[list[int]]  # the nodes of each sequence

    @classmethod
    def of(cls, sequences: Sequence[tuple[int, ...]]) -> "PrefixTree":
        tree = cls([], [], [], [], [[] for _ in sequences])
        previous: tuple[int, ...] = ()
        path: list[int] = []
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[index]
            shared, start = shared_length(previous, sequence), len(tree)
            path = [*path[:shared], *range(start, start + len(sequence) - shared)]
            tree.ids.extend(sequence[shared:])
            tree.positions.extend(range(shared, len(sequence)))
            tree.parents.extend([-1, *path][shared:-1])
            tree.ends.extend(path[shared:])
            for node in path:
                tree.ends[node] = len(tree)
            tree.paths[index], previous = path, sequence
        return tree

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Visibility:
    """A node attends to itself and its ancestors. Both fields are the tree's, on the device."""

    positions: Tensor
    ends: Tensor

    @classmethod
    def of(cls, tree: PrefixTree, device: torch.device, padding: int = 0) -> "Visibility":
        """Each node of the padding sees only itself."""
        ends = [*tree.ends, *range(len(tree) + 1, len(tree) + padding + 1)]
        return cls(on_device(tree.positions + [0] * padding, device), on_device(ends, device))

    def sees(self, query: Tensor, key: Tensor, window: int | None = None) -> Tensor:
        is_ancestor = (key <= query) & (query < self.ends[key])
        return is_ancestor if window is None else is_ancestor & (self.positions[query] - self.positions[key] < window)
