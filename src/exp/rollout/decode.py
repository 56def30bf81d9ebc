"""The fast sampler: each prefix is computed once, and a finished completion gives its place to a waiting one."""

import math
import random
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from exp.progress import made_progress
from exp.rollout.attention import AttentionLayout, layout_attention, on_device
from exp.rollout.burst import ActiveSequence, Burst, Group, prompt_groups, start_sequences
from exp.rollout.cache import KVCache, NextTokenLayout, PrefillLayout, Seat
from exp.rollout.pace import STEP_BY_STEP, DecodingStep, Pace
from exp.rollout.prefix_cache import PrefixCache
from exp.rollout.record import OnFinish, Request, Rollout
from exp.rollout.settings import Sampling, Stopper
from exp.rollout.tree import shared_length

_MOST_PLACES = 8


@dataclass(frozen=True)
class Limits:
    rows: int  # in flight
    pass_tokens: int  # of prompts, in one pass
    prefix_tokens: int  # that are kept for later prompts


def decode(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    requests: Sequence[Request],
    sampling: Sampling,
    limits: Limits,
    pace: Pace = STEP_BY_STEP,
    prefixes: PrefixCache | None = None,
    on_finish: OnFinish | None = None,
) -> list[Rollout]:
    """`prefixes` holds what earlier calls computed with these weights, and gains what this one does."""
    stopper, rows = Stopper(tokenizer, sampling), start_sequences(requests)
    cache, waiting = _plan(rows, sampling.max_new_tokens, limits.rows, model.device)
    index_of = {row: index for index, row in enumerate(rows)}
    rollouts: dict[int, Rollout] = {}

    def without_finished(live: list[ActiveSequence]) -> list[ActiveSequence]:
        decoder.release(finished := [row for row in live if row.is_over])
        for row in finished:
            rollouts[index_of[row]] = rollout = stopper.finish(requests[index_of[row]], row.tokens, row.log_probs)
            if on_finish:
                on_finish(index_of[row], rollout)
        return [row for row in live if not row.is_over]

    live: list[ActiveSequence] = []
    with without_gradients(model), layout_attention(model):
        decoder = _Decoder(
            model, cache, PrefixCache() if prefixes is None else prefixes, limits, sampling, stopper, pace
        )
        while live or waiting:
            if groups := _admit(waiting, cache):
                live += without_finished(decoder.first_tokens(groups))
            if live:
                live = without_finished(decoder.next_burst(live, may_shrink=not waiting))
    return [rollouts[index] for index in range(len(rows))]


def without_gradients(model: PreTrainedModel) -> AbstractContextManager[Any]:
    """Inference mode is quicker, but there autocast would cast every float32 weight again for every token."""
    casts_weights = torch.is_autocast_enabled(model.device.type) and model.dtype == torch.float32
    return torch.no_grad() if casts_weights else torch.inference_mode()


def layout_logits(
    model: PreTrainedModel, ids: Tensor, positions: Tensor, layout: AttentionLayout, keep: Tensor | int = 0
) -> Tensor:
    # Not `model(...)`: ZeRO-3 hooks a collective onto that, and ranks take different numbers of steps.
    output = model.forward(
        input_ids=ids[None], position_ids=positions[None], layout=layout, use_cache=False, logits_to_keep=keep
    )
    return output.logits[0].float()


def take_step(model: PreTrainedModel, cache: KVCache, shape: tuple[int, int], seats: Tensor, burst: Burst) -> None:
    """Feed each row its newest token, and choose the next. `seats` has each row's cell and prompt length: [2, rows]."""
    layout = NextTokenLayout(cache, shape, seats[0], seats[1], burst.positions)
    burst.advance(layout_logits(model, burst.tokens, burst.positions, layout))


class _Decoder:
    def __init__(
        self,
        model: PreTrainedModel,
        cache: KVCache,
        prefixes: PrefixCache,
        limits: Limits,
        sampling: Sampling,
        stopper: Stopper,
        pace: Pace,
    ) -> None:
        self._model, self._cache, self._prefixes, self._limits = model, cache, prefixes, limits
        self._stopper, self._pace = stopper, pace
        self._burst_of = partial(Burst, sampling=sampling, ends=on_device(sorted(sampling.end_ids), cache.device))
        self._recorded: dict[tuple[int, int], tuple[DecodingStep, Tensor, Burst]] = {}  # for the cache's present shape

    def first_tokens(self, groups: Sequence[Group]) -> list[ActiveSequence]:
        waiting = deque(sorted(groups, key=lambda group: group[0].prompt))  # those that share the most are neighbours
        rows, logits = [row for group in waiting for row in group], []
        while waiting:
            logits.append(self._prefill(self._next_pass(waiting)))
        burst = self._burst_of(rows, 1)
        burst.advance(torch.cat(logits))
        burst.append_to(rows, self._stopper)
        return rows

    def next_burst(self, rows: list[ActiveSequence], may_shrink: bool) -> list[ActiveSequence]:
        self._cache.reserve(self._pace.steps, may_shrink)
        burst = self._replayed(rows) if self._pace.record else self._launched(rows)
        burst.append_to(rows, self._stopper)
        return rows

    def release(self, finished: Sequence[ActiveSequence]) -> None:
        """A reply's last token was never read, and the rest of its burst may have overwritten the one before."""
        kept = [(row.seat, (*row.prompt, *row.tokens[:-2])) for row in finished if row.continues and row.seat]
        self._cache.copy_to(self._prefixes, kept)
        self._prefixes.trim(self._limits.prefix_tokens)
        self._cache.release(_seats(finished))

    def _next_pass(self, waiting: deque[Group]) -> list[ActiveSequence]:
        """As many rows as have at most a pass's tokens left to compute."""
        rows: list[ActiveSequence] = []
        tokens = 0
        while waiting:
            prompt = waiting[0][0].prompt
            shared = shared_length(rows[-1].prompt if rows else (), prompt)
            tokens += len(prompt) - max(shared, len(self._prefixes.find(prompt)))
            if rows and tokens > self._limits.pass_tokens:
                break
            rows += waiting.popleft()
        return rows

    def _prefill(self, rows: Sequence[ActiveSequence]) -> Tensor:
        """Store the prompts, and return the logits of every row's first token. Equal prompts are neighbours."""
        seats = {prompt: _seats(list(group)) for prompt, group in groupby(rows, key=lambda row: row.prompt)}
        layout = PrefillLayout(self._cache, self._prefixes, seats)
        logits = layout_logits(self._model, layout.ids, layout.positions, layout, keep=layout.last_tokens)
        self._prefixes.trim(self._limits.prefix_tokens)
        made_progress()
        return logits[on_device([n for n, group in enumerate(seats.values()) for _ in group], self._cache.device)]

    def _launched(self, rows: list[ActiveSequence]) -> Burst:
        seats, burst = on_device(self._seat_table(rows), self._cache.device), self._burst_of(rows, self._pace.steps)
        for _ in range(burst.steps):
            take_step(self._model, self._cache, (len(self._cache.slots), self._cache.shape[1]), seats, burst)
        return burst

    def _replayed(self, rows: list[ActiveSequence]) -> Burst:
        """A recording has fixed shapes, so fillers take the cells that no row has."""
        assert self._pace.record
        shape, (cells, prompts) = self._cache.shape, self._seat_table(rows)
        idle = self._idle_cells(set(cells))
        fillers = [ActiveSequence((0,) * prompt, random.Random(0), [0], is_over=True) for prompt in idle.values()]
        seats = on_device([[*cells, *idle], [*prompts, *idle.values()]], self._model.device)
        burst = self._burst_of(rows + fillers, self._pace.steps, longest=shape[1])
        steps = burst.steps
        if shape in self._recorded:
            self._recorded[shape][1].copy_(seats)
            self._recorded[shape][2].copy_from(burst)
        else:
            self._recorded.clear()
            replay = self._pace.record(partial(take_step, self._model, self._cache, shape, seats, burst))
            self._recorded[shape], steps = (replay, seats, burst), steps - 1
        replay, _, burst = self._recorded[shape]
        for _ in range(steps):
            replay()
        return burst

    def _seat_table(self, rows: Sequence[ActiveSequence]) -> list[list[int]]:
        return [[seat.cell(self._cache.places) for seat in _seats(rows)], [len(row.prompt) for row in rows]]

    def _idle_cells(self, taken: set[int]) -> dict[int, int]:
        """With the length of the prompt in each, after which a filler writes where no live row looks."""
        prompts, places = {slot.index: slot.prompt for slot in self._cache.slots}, self._cache.places
        cells = range(self._cache.shape[0] * places)
        return {cell: prompts.get(cell // places, 0) for cell in cells if cell not in taken}


def _plan(
    rows: Sequence[ActiveSequence], new_tokens: int, max_rows: int, device: torch.device
) -> tuple[KVCache, deque[Group]]:
    """An empty cache, and the rows in groups that each fit into it."""
    sizes = Counter(row.prompt for row in rows).values()
    longest = max(len(row.prompt) for row in rows)
    # Sharing a slot saves reading the prompt again, but has each row skip over the others' tokens.
    largest = min(max(sizes), max_rows)
    worth_sharing = min(math.ceil(longest / new_tokens), _MOST_PLACES)
    places = max(count for count in range(1, worth_sharing + 1) if largest % count == 0)
    slots = min(max_rows // places, sum(math.ceil(size / places) for size in sizes))
    return KVCache(slots, places, longest + places * new_tokens, device), deque(prompt_groups(rows, largest))


def _admit(waiting: deque[Group], cache: KVCache) -> list[Group]:
    groups = []
    while waiting and cache.has_room(len(waiting[0])):
        groups.append(group := waiting.popleft())
        for row, seat in zip(group, cache.admit(len(group[0].prompt), len(group)), strict=True):
            row.seat = seat
    return groups


def _seats(rows: Sequence[ActiveSequence]) -> list[Seat]:
    return [row.seat for row in rows if row.seat]
