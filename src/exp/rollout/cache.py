"""The keys and values of completions in flight, allocated once and written in place.

A slot holds one prompt and, after it, the tokens of up to `places` completions of it, interleaved:

    [ prompt ............ | a0 b0 | a1 b1 | a2 b2 | free ... ]

so that those completions read one copy of the prompt. A bias hides each one's tokens from the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from exp.rollout.tiles import TiledLayout


@dataclass(eq=False)
class Slot:
    index: int
    used: int  # columns
    live: int  # completions


@dataclass(frozen=True)
class Seat:
    slot: Slot
    place: int


class Cache:
    def __init__(self, slots: int, places: int, columns: int, device: torch.device) -> None:
        self.places, self.device = places, device
        self.slots: list[Slot] = []  # those in use are always the first ones
        self.visible = torch.zeros(slots, places, columns, dtype=torch.bool, device=device)
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # keys and values: [slots, heads, columns, dim]

    def has_room(self, completions: int) -> bool:
        return (len(self.visible) - len(self.slots)) * self.places >= completions

    def admit(self, prompt_length: int, completions: int) -> list[Seat]:
        seats = []
        for first in range(0, completions, self.places):
            slot = Slot(len(self.slots), prompt_length, min(self.places, completions - first))
            self.slots.append(slot)
            self.visible[slot.index] = False
            self.visible[slot.index, :, :prompt_length] = True
            seats += [Seat(slot, place) for place in range(slot.live)]
        return seats

    def release(self, seats: Sequence[Seat]) -> None:
        """Free the slots that these completions leave empty, by moving the last slot into each gap."""
        for seat in seats:
            seat.slot.live -= 1
        for gap in reversed(range(len(self.slots))):
            if self.slots[gap].live == 0 and (last := self.slots.pop()).index != gap:
                self.visible[gap] = self.visible[last.index]
                for states in (states for layer in self._layers.values() for states in layer):
                    states[gap, :, : last.used] = states[last.index, :, : last.used]
                self.slots[gap], last.index = last, gap

    def write(
        self, layer: nn.Module, key: Tensor, value: Tensor, slots: Tensor, columns: Tensor
    ) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            count, _, width = self.visible.shape
            # Zeros, since a NaN in a hidden column would still spoil the softmax.
            self._layers[layer] = (
                value.new_zeros(count, key.shape[1], width, key.shape[2]),
                value.new_zeros(count, value.shape[1], width, value.shape[2]),
            )
        keys, values = self._layers[layer]
        keys[slots, :, columns] = key.to(keys.dtype)
        values[slots, :, columns] = value
        return keys, values

    @property
    def layer_count(self) -> int:
        return len(self._layers)


class PrefillLayout:
    """Prompts laid end to end. Each is computed once, and stored in all of its slots."""

    def __init__(self, cache: Cache, seats_by_prompt: Sequence[Sequence[Seat]]) -> None:
        self._cache = cache
        lengths = [seats[0].slot.used for seats in seats_by_prompt]
        self._tiles = TiledLayout(lengths, [[]] * len(lengths), cache.device)
        writes, start = [], 0
        for seats, length in zip(seats_by_prompt, lengths, strict=True):
            slots = [seat.slot.index for seat in seats if seat.place == 0]
            writes += [(start + column, slot, column) for slot in slots for column in range(length)]
            start += length
        self._tokens, self._slots, self._columns = torch.tensor(writes, device=cache.device).T

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        self._cache.write(layer, key[self._tokens], value[self._tokens], self._slots, self._columns)
        return self._tiles.attend(layer, query, key, value, scaling)


class StepLayout:
    """One new token for each completion in flight."""

    def __init__(self, cache: Cache, seats: Sequence[Seat]) -> None:
        self._cache = cache
        cells = [(seat.slot.index, seat.place, seat.slot.used + seat.place) for seat in seats]
        self._slots, places, self._columns = torch.tensor(cells, device=cache.device).T.contiguous()
        cache.visible[self._slots, places, self._columns] = True
        for slot in cache.slots:
            slot.used += cache.places
        self._visible = cache.visible[: len(cache.slots), :, : max(slot.used for slot in cache.slots)]
        self._cell_of_row = self._slots * cache.places + places
        self._row_of_cell = self._slots.new_zeros(len(cache.slots) * cache.places)  # an empty cell borrows row 0
        self._row_of_cell[self._cell_of_row] = torch.arange(len(seats), device=cache.device)
        self._biases: dict[int, Tensor] = {}

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        keys, values = self._cache.write(layer, key, value, self._slots, self._columns)
        slots, places, columns = self._visible.shape
        heads, sharers = key.shape[1], query.shape[1] // key.shape[1]
        # All queries that read the same keys, whichever completion or head they are from, go in as one sequence.
        queries = query.index_select(0, self._row_of_cell).view(slots, places, heads, sharers, -1)
        output = scaled_dot_product_attention(
            queries.transpose(1, 2).flatten(2, 3),
            keys[:slots, :, :columns],
            values[:slots, :, :columns],
            self._bias(sharers, values.dtype),
            scale=scaling,
        )
        by_cell = output.unflatten(2, (places, sharers)).transpose(1, 2).reshape(slots * places, heads * sharers, -1)
        return by_cell.index_select(0, self._cell_of_row)

    def _bias(self, sharers: int, dtype: torch.dtype) -> Tensor:
        if sharers not in self._biases:
            bias = torch.where(self._visible, 0.0, -torch.inf).to(dtype)
            self._biases[sharers] = bias.repeat_interleave(sharers, dim=1)[:, None]
        return self._biases[sharers]
