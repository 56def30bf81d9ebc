"""The keys and values of completions in flight, written in place.

A slot holds one prompt and, after it, the tokens of up to `places` completions of it, interleaved:

    [ prompt ............ | a0 b0 | a1 b1 | a2 b2 | free ... ]

so that those completions read one copy of the prompt. A bias hides each one's tokens from the others.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from exp.rollout.attention import Variant, bias_from, fused_attention, on_device, plain_attention
from exp.rollout.prefix_cache import PrefixCache
from exp.rollout.tiles import TiledLayout
from exp.rollout.tree import PrefixTree

_FEWEST_COLUMNS = 256
_ALIGNMENT = 16  # of a bias's rows, which a GPU's kernel would otherwise copy
_FEW_KEYS = 1024  # with more, a CPU's fused kernel is slower than plain products for so few queries
_HALVINGS = 3  # of the slots, as completions finish


@dataclass(eq=False)
class Slot:
    """A row of the cache."""

    index: int
    used: int  # columns that are written or reserved
    live: int  # completions that have not finished
    prompt: int = 0  # columns that the prompt takes


@dataclass(frozen=True)
class Seat:
    """Where one completion is stored: a slot, and which of its interleaved places."""

    slot: Slot
    place: int

    def cell(self, places: int) -> int:
        """Its number among the places of all slots."""
        return self.slot.index * places + self.place

    def column(self, position: int, places: int) -> int:
        prompt = self.slot.prompt
        return position if position < prompt else prompt + (position - prompt) * places + self.place


class KVCache:
    """It has at most `slots` and `columns`, and allocates what is needed, in a few sizes."""

    def __init__(self, slots: int, places: int, columns: int, device: torch.device) -> None:
        self.places, self.device = places, device
        self.slots: list[Slot] = []  # those in use are always the first ones
        self._most_slots, self._most_columns = slots, columns + -columns % _ALIGNMENT
        self.shape = slots, 0  # as allocated
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # keys and values: [slots, heads, columns, dim]

    def has_room(self, completions: int) -> bool:
        return (self._most_slots - len(self.slots)) * self.places >= completions

    def admit(self, prompt_length: int, completions: int) -> list[Seat]:
        seats = []
        for first in range(0, completions, self.places):
            slot = Slot(len(self.slots), prompt_length, min(self.places, completions - first), prompt_length)
            self.slots.append(slot)
            seats += [Seat(slot, place) for place in range(slot.live)]
        self._resize(self._most_slots, self._columns_for(prompt_length))
        return seats

    def reserve(self, steps: int, may_shrink: bool = False) -> None:
        """Make room for as many more tokens of each completion."""
        for slot in self.slots:
            slot.used = min(slot.used + steps * self.places, self._most_columns)
        sizes = [-(-self._most_slots // 2**times) for times in range(_HALVINGS + 1 if may_shrink else 1)]
        columns = self._columns_for(max(slot.used for slot in self.slots))
        self._resize(min(size for size in sizes if size >= len(self.slots)), columns)

    def copy_to(self, prefixes: PrefixCache, sequences: Sequence[tuple[Seat, tuple[int, ...]]]) -> None:
        """Keep these tokens, which each seat holds from its first column on, for later prompts."""
        sources = []
        for seat, tokens in sequences:
            cells, held = prefixes.add(tokens)
            sources += [(cells[n], seat.slot.index, seat.column(n, self.places)) for n in range(held, len(tokens))]
        if sources:
            targets, slots, columns = on_device(sources, self.device).T
            for layer, (keys, values) in self._layers.items():
                prefixes.write(layer, targets, keys[slots, :, columns], values[slots, :, columns])

    def release(self, seats: Sequence[Seat]) -> None:
        """Free the slots that these completions leave empty, by moving the last slot into each gap."""
        for seat in seats:
            seat.slot.live -= 1
        for gap in reversed(range(len(self.slots))):
            if self.slots[gap].live == 0 and (last := self.slots.pop()).index != gap:
                for states in (states for layer in self._layers.values() for states in layer):
                    states[gap, :, : last.used] = states[last.index, :, : last.used]
                self.slots[gap], last.index = last, gap

    def write(
        self, layer: nn.Module, key: Tensor, value: Tensor, slots: Tensor, columns: Tensor
    ) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            self._layers[layer] = self._zeros(key.to(value.dtype)), self._zeros(value)
        keys, values = self._layers[layer]
        keys[slots, :, columns] = key.to(keys.dtype)
        values[slots, :, columns] = value
        return keys, values

    def _columns_for(self, needed: int) -> int:
        """256, 384, 512, 768, 1024 and so on, and never fewer than before."""
        power = max(_FEWEST_COLUMNS, 1 << (needed - 1).bit_length())
        size = power * 3 // 4 if _FEWEST_COLUMNS < needed <= power * 3 // 4 else power
        return max(self.shape[1], min(size, self._most_columns))

    def _resize(self, slots: int, columns: int) -> None:
        if (slots, columns) == self.shape:
            return
        kept = slice(min(slots, self.shape[0])), slice(None), slice(self.shape[1])
        self.shape = slots, columns
        for layer, (keys, values) in self._layers.items():  # so only one layer is held twice
            self._layers[layer] = new_keys, new_values = self._zeros(keys), self._zeros(values)
            new_keys[kept], new_values[kept] = keys[kept], values[kept]

    def _zeros(self, like: Tensor) -> Tensor:
        """Zeros, since a NaN in a hidden column would still spoil the softmax."""
        return like.new_zeros(self.shape[0], like.shape[1], self.shape[1], like.shape[-1])


class PrefillLayout:
    """Prompts as a prefix tree, of which only what `prefixes` lacks is computed. Each is then copied to its slots."""

    def __init__(self, cache: KVCache, prefixes: PrefixCache, seats: Mapping[tuple[int, ...], Sequence[Seat]]) -> None:
        self._cache, self._prefixes, device = cache, prefixes, cache.device
        tree = PrefixTree.of(list(seats))
        cells: dict[int, int] = {}  # by node
        lasts = [path[-1] for path in tree.paths]
        computed = set(lasts)  # even if they are held, for their logits
        for prompt, path in zip(seats, tree.paths, strict=True):
            own, held = prefixes.add(prompt)
            cells |= dict(zip(path, own, strict=True))
            computed.update(path[held:])
        nodes = sorted(computed)
        self.ids, self.positions, self._new_cells = (
            on_device([values[node] for node in nodes], device) for values in (tree.ids, tree.positions, cells)
        )
        self.last_tokens = on_device([bisect_left(nodes, last) for last in lasts], device)
        self._cells = on_device([cells[node] for node in range(len(tree))], device)
        self._tiles = TiledLayout(tree, device, nodes)
        copies = [
            torch.stack([torch.tensor(path), torch.full([len(path)], seat.slot.index), torch.arange(len(path))])
            for path, group in zip(tree.paths, seats.values(), strict=True)
            for seat in group
            if seat.place == 0
        ]
        self._nodes, self._slots, self._columns = on_device(torch.cat(copies, 1), device)

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None, variant: Variant
    ) -> Tensor:
        key, value = (
            held.index_select(0, self._cells) for held in self._prefixes.write(layer, self._new_cells, key, value)
        )
        copies = key.index_select(0, self._nodes), value.index_select(0, self._nodes)
        self._cache.write(layer, *copies, self._slots, self._columns)
        return self._tiles.attend(layer, query, key, value, scaling, variant)


class NextTokenLayout:
    """One new token for each row, worked out on the device from its cell, its prompt's length and its position."""

    def __init__(
        self, cache: KVCache, shape: tuple[int, int], cells: Tensor, prompts: Tensor, positions: Tensor
    ) -> None:
        """`shape` is the slots to attend to and the cache's columns; the rest is [rows]."""
        self._cache, self._shape, self._cell_of_row = cache, shape, cells
        places, rows = cache.places, torch.arange(len(cells), device=cells.device)
        self._slots, self._columns = cells // places, prompts + (positions - prompts) * places + cells % places
        self._row_of_cell = cells.new_zeros(shape[0] * places).scatter(0, cells, rows)  # an empty cell borrows row 0
        past_prompt = torch.arange(shape[1], device=cells.device) - prompts[:, None]
        in_prompt = past_prompt < 0
        self._distances = (positions - prompts)[:, None] - torch.where(in_prompt, past_prompt, past_prompt // places)
        self._visible = (in_prompt | (past_prompt % places == cells[:, None] % places)) & (self._distances >= 0)
        self._is_fused = cells.is_cuda or shape[0] * shape[1] <= _FEW_KEYS
        self._biases: dict[tuple[int, int | None], Tensor] = {}

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None, variant: Variant
    ) -> Tensor:
        keys, values = self._cache.write(layer, key, value, self._slots, self._columns)
        slots, places = self._shape[0], self._cache.places
        heads, sharers = key.shape[1], query.shape[1] // key.shape[1]
        # All queries that read the same keys, whichever completion or head they are from, go in as one sequence.
        queries = query.index_select(0, self._row_of_cell).view(slots, places, heads, sharers, -1)
        if variant.sinks is not None:
            variant = replace(variant, sinks=variant.sinks.view(heads, sharers).repeat(1, places))
        output = (fused_attention if self._is_fused and not variant.changes_scores else plain_attention)(
            queries.transpose(1, 2).flatten(2, 3),
            keys[:slots],
            values[:slots],
            self._bias(sharers, variant.window, values.dtype),
            scaling,
            variant,
        )
        by_cell = output.unflatten(2, (places, sharers)).transpose(1, 2).reshape(slots * places, heads * sharers, -1)
        return by_cell.index_select(0, self._cell_of_row)

    def _bias(self, sharers: int, window: int | None, dtype: torch.dtype) -> Tensor:
        if (sharers, window) not in self._biases:
            visible = self._visible if window is None else self._visible & (self._distances < window)
            bias = bias_from(visible.index_select(0, self._row_of_cell), dtype)
            self._biases[sharers, window] = (
                bias[:, None].expand(-1, sharers, -1).reshape(self._shape[0], 1, -1, self._shape[1])
            )
        return self._biases[sharers, window]
