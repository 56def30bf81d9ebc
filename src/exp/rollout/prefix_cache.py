"""The keys and values of prefixes that have been computed, for any later prompt that begins with one."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

_ROOT = -1


class PrefixCache:
    """Each token that it holds has a cell, which is found from the token and the cell of the one before."""

    def __init__(self) -> None:
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # keys and values: [cells, heads, dim]
        self._cells: OrderedDict[tuple[int, int], int] = OrderedDict()  # the least recently used first
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._cells)

    def find(self, tokens: Sequence[int]) -> list[int]:
        """The cells of the longest prefix that it holds."""
        cells, cell = [], _ROOT
        for token in tokens:
            if (found := self._cells.get((cell, token))) is None:
                break
            cells.append(cell := found)
        return cells

    def add(self, tokens: Sequence[int]) -> tuple[list[int], int]:
        """A cell for each token, and how many of the first were held already. The caller must write the others."""
        cells = self.find(tokens)
        held = len(cells)
        for token in tokens[held:]:
            cell = self._free.pop() if self._free else len(self._cells)
            self._cells[cells[-1] if cells else _ROOT, token] = cell
            cells.append(cell)
        # From the end, so that a token always counts as more recent than those that follow it, and outlives them.
        for step in reversed(list(zip([_ROOT, *cells], tokens, strict=False))):
            self._cells.move_to_end(step)
        return cells, held

    def trim(self, capacity: int) -> None:
        while len(self._cells) > capacity:
            self._free.append(self._cells.popitem(last=False)[1])

    def write(self, layer: nn.Module, cells: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Returns all the layer's cells."""
        keys, values = self._layers.get(layer) or (key.to(value.dtype)[:0], value[:0])
        if len(keys) < (needed := len(self._cells) + len(self._free)):
            self._layers[layer] = keys, values = _grown(keys, needed), _grown(values, needed)
        keys[cells], values[cells] = key.to(keys.dtype), value
        return keys, values


def _grown(states: Tensor, needed: int) -> Tensor:
    larger = states.new_empty(needed + needed // 4, *states.shape[1:])
    larger[: len(states)] = states
    return larger
