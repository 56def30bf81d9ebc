"""Lay sequences end to end with no padding, each distinct prefix once, in packs of a bounded size."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, groupby, pairwise

import torch
from torch import Tensor

from exp.rollout.attention import on_device
from exp.rollout.flex import FlexLayout
from exp.rollout.record import Call, Candidates, Rollout
from exp.rollout.tiles import TiledLayout
from exp.rollout.tree import PrefixTree, shared_length

UNSCORED = -100  # the label that transformers and TRL skip


@dataclass(frozen=True)
class Tokens:
    """As much of a rollout as scoring needs."""

    prompt_ids: tuple[int, ...]
    completion_ids: tuple[int, ...]
    candidates: Candidates | None = None  # which limit the softmax
    calls: tuple[Call, ...] = ()  # an agent's, whose replies lie end to end in `completion_ids`

    @classmethod
    def of(cls, rollout: Rollout) -> "Tokens":
        return cls(rollout.prompt_ids, rollout.completion_ids, rollout.candidates, rollout.calls)

    def sequences(self) -> list["Tokens"]:
        """What the model reads to score these tokens: the row itself, or each of its calls."""
        if not (self.calls and self.completion_ids):
            return [Tokens(self.prompt_ids, self.completion_ids, self.candidates)]
        parts = (slice(*ends) for ends in pairwise(accumulate((call.length for call in self.calls), initial=0)))
        return [
            Tokens(call.prompt_ids, self.completion_ids[part], self.candidates and self.candidates[part])
            for call, part in zip(self.calls, parts, strict=True)
        ]


def by_prompt(prompts: Iterable[tuple[int, ...]]) -> list[list[int]]:
    """Indices, grouped by equal prompts."""
    groups = defaultdict(list)
    for index, prompt in enumerate(prompts):
        groups[prompt].append(index)
    return list(groups.values())


def plan_packs(rows: Sequence[Tokens], budget: int) -> list[list[int]]:
    """Indices of the rows in each pack. In the order of their tokens, the rows that share the most are neighbours."""
    order = sorted(range(len(rows)), key=lambda index: list(map(_read_tokens, rows[index].sequences())))
    pieces = [_Piece()]
    for _, members in groupby(order, key=lambda index: rows[index].prompt_ids):
        group = list(members)
        # Each piece repeats the prompt, so a group stays whole if it can.
        if not pieces[-1].extended(rows, group).fits(budget) and _Piece().extended(rows, group).fits(budget):
            pieces.append(_Piece())
        for index in group:
            if not (longer := pieces[-1].extended(rows, [index])).fits(budget):
                pieces.append(longer := _Piece().extended(rows, [index]))
            pieces[-1] = longer
    pieces = [piece for piece in pieces if piece.members]
    packs = fill_bins([piece.tokens for piece in pieces], budget)
    return [[index for piece in pack for index in pieces[piece].members] for pack in packs]


@dataclass(frozen=True)
class _Piece:
    """Neighbouring rows, which go into one pack."""

    members: tuple[int, ...] = ()
    tokens: int = 0  # distinct ones
    longest_prompt: int = 0
    longest_row: int = 0
    last: tuple[tuple[int, ...], ...] = ()  # the sequences of its last row

    def extended(self, rows: Sequence[Tokens], indices: Sequence[int]) -> "_Piece":
        piece = self
        for index in indices:
            sequences = rows[index].sequences()
            read, prompt = tuple(map(_read_tokens, sequences)), max(len(one.prompt_ids) for one in sequences)
            tokens = piece.tokens + _distinct_tokens(piece.last + read) - _distinct_tokens(piece.last)
            longest = max(piece.longest_prompt, prompt), max(piece.longest_row, _distinct_tokens(read))
            piece = _Piece((*piece.members, index), tokens, *longest, read)
        return piece

    def fits(self, budget: int) -> bool:
        """A prompt that nearly fills the budget may overdraw it, or it would be repeated for every completion."""
        return self.tokens <= max(budget, self.longest_prompt + budget // 4, self.longest_row)


def _distinct_tokens(sequences: Sequence[tuple[int, ...]]) -> int:
    return sum(len(after) - shared_length(before, after) for before, after in pairwise([(), *sorted(sequences)]))


def _read_tokens(row: Tokens) -> tuple[int, ...]:
    """The last token predicts nothing."""
    return (row.prompt_ids + row.completion_ids)[:-1]


def fill_bins(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """First fit, largest first. An item over the capacity gets a bin to itself."""
    bins: list[list[int]] = []
    free: list[int] = []
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        place = next((place for place, room in enumerate(free) if room >= sizes[item]), len(bins))
        if place == len(bins):
            bins.append([])
            free.append(capacity)
        bins[place].append(item)
        free[place] -= sizes[item]
    return bins


@dataclass(frozen=True)
class PackLayout:
    attend: Callable[..., Tensor]
    scored: Tensor  # the node that predicts each completion token, row after row. Rows may share one.


class Pack:
    """The rows as one prefix tree, so that what several begin with is computed once.

    `whole` keeps each completion's last token too. It predicts nothing, but the experts' balancing loss counts it.
    """

    def __init__(self, rows: Sequence[Tokens], device: torch.device, whole: bool = False) -> None:
        tree = PrefixTree.of([row.prompt_ids + row.completion_ids if whole else _read_tokens(row) for row in rows])
        scored = [
            node
            for row, path in zip(rows, tree.paths, strict=True)
            for node in path[len(row.prompt_ids) - 1 :][: len(row.completion_ids)]
        ]
        labels = [token for row in rows for token in row.completion_ids]
        self.input_ids, self.position_ids, self.labels = (
            on_device([values], device) for values in (tree.ids, tree.positions, labels)
        )
        # How many rows each token stands for.
        self.uses = on_device(torch.tensor([*chain(*tree.paths)]).bincount()[None], device) if whole else None
        layout = (FlexLayout if device.type == "cuda" else TiledLayout)(tree, device)
        self.layout = PackLayout(layout.attend, on_device(scored, device))


def plan_padded(rows: Sequence[Tokens], budget: int) -> list[list[int]]:
    """For a model that can't take packs: batches of rows of like length, whose padding counts toward the budget."""
    each = [[len(one.prompt_ids) + len(one.completion_ids) for one in row.sequences()] for row in rows]
    lengths, count = list(map(max, each)), 0
    batches: list[list[int]] = []
    for index in sorted(range(len(rows)), key=lengths.__getitem__):
        count += len(each[index])
        if not batches or count * lengths[index] > budget:
            batches.append([])
            count = len(each[index])
        batches[-1].append(index)
    return batches


def left_padded(sequences: Sequence[tuple[int, ...]], device: torch.device, pad_id: int = 0) -> tuple[Tensor, Tensor]:
    """Ids and their mask, as sampling needs them: [rows, length] each."""
    width = max(map(len, sequences))
    ids = [(pad_id,) * (width - len(sequence)) + sequence for sequence in sequences]
    mask = [[0] * (width - len(sequence)) + [1] * len(sequence) for sequence in sequences]
    return on_device(ids, device), on_device(mask, device)


def right_padded(rows: Sequence[Tokens], device: torch.device, multiple: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """Ids, their mask, and the completion token that each position predicts: [rows, length] each."""

    def stacked(lines: Iterable[tuple[int, ...]], padding: int) -> Tensor:
        return torch.tensor([line + (padding,) * (width - len(line)) for line in lines], device=device)

    ids = [row.prompt_ids + row.completion_ids for row in rows]  # the last predicts nothing, but the experts count it
    width = math.ceil(max(map(len, ids)) / multiple) * multiple
    labels = ((UNSCORED,) * (len(row.prompt_ids) - 1) + row.completion_ids for row in rows)
    return stacked(ids, 0), stacked(((1,) * len(line) for line in ids), 0), stacked(labels, UNSCORED)
