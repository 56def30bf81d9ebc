"""The fast sampler: each prompt is computed once, and a finished completion gives its place to a waiting one."""

import math
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from exp.rollout.attention import Layout, layout_attention
from exp.rollout.cache import Cache, PrefillLayout, Seat, StepLayout
from exp.rollout.choice import choose, log_probs_of, penalise_repeats
from exp.rollout.packing import by_prompt, fill_bins
from exp.rollout.record import Request, Rollout
from exp.rollout.settings import Sampling, Stopper

_MOST_PLACES = 8


@dataclass
class ActiveSequence:
    """A completion in flight."""

    prompt: tuple[int, ...]
    seat: Seat
    random: random.Random
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)


@torch.inference_mode()
def decode(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    requests: Sequence[Request],
    sampling: Sampling,
    max_rows: int,
    token_budget: int,
) -> list[Rollout]:
    stopper = Stopper(tokenizer, sampling)
    cache, waiting = _plan(requests, sampling.max_new_tokens, max_rows, model.device)
    rows: dict[int, ActiveSequence] = {}
    live: list[ActiveSequence] = []
    with layout_attention(model):
        while live or waiting:
            logits = [step(model, cache, live)] if live else []
            groups = _admit(requests, waiting, cache, rows)
            for pack in fill_bins([len(group[0].prompt) for group in groups], token_budget):
                logits.append(prefill(model, cache, [groups[index] for index in pack]))
                live += [row for index in pack for row in groups[index]]
            _append_tokens(live, torch.cat(logits) if len(logits) > 1 else logits[0], sampling)
            finished = [stopper.reason(row.tokens) is not None for row in live]
            cache.release([row.seat for row, done in zip(live, finished, strict=True) if done])
            live = [row for row, done in zip(live, finished, strict=True) if not done]
    return [
        stopper.finish(request, rows[index].tokens, rows[index].log_probs) for index, request in enumerate(requests)
    ]


def prefill(model: PreTrainedModel, cache: Cache, groups: Sequence[Sequence[ActiveSequence]]) -> Tensor:
    """Store each group's prompt, and return the logits of every row's first token."""
    prompts = [group[0].prompt for group in groups]
    ids = [token for prompt in prompts for token in prompt]
    positions = [position for prompt in prompts for position in range(len(prompt))]
    last_tokens = torch.tensor([len(prompt) for prompt in prompts], device=model.device).cumsum(0) - 1
    layout = PrefillLayout(cache, [[row.seat for row in group] for group in groups])
    logits = _forward(model, ids, positions, layout, keep=last_tokens)
    return logits[[index for index, group in enumerate(groups) for _ in group]]


def step(model: PreTrainedModel, cache: Cache, rows: Sequence[ActiveSequence]) -> Tensor:
    """Feed each row its newest token, and return the logits of the next."""
    positions = [len(row.prompt) + len(row.tokens) - 1 for row in rows]
    layout = StepLayout(cache, [row.seat for row in rows])
    return _forward(model, [row.tokens[-1] for row in rows], positions, layout, keep=0)


def _forward(
    model: PreTrainedModel, ids: list[int], positions: list[int], layout: Layout, keep: Tensor | int
) -> Tensor:
    input_ids, position_ids = torch.tensor([[ids], [positions]], device=model.device)
    # Not `model(...)`: ZeRO-3 hooks a collective onto that, and ranks take different numbers of steps.
    output = model.forward(
        input_ids=input_ids, position_ids=position_ids, layout=layout, use_cache=False, logits_to_keep=keep
    )
    return output.logits[0].float()


def _plan(
    requests: Sequence[Request], new_tokens: int, max_rows: int, device: torch.device
) -> tuple[Cache, deque[list[int]]]:
    """An empty cache, and the requests in groups that each fit into it."""
    groups = by_prompt(request.prompt_ids for request in requests)
    longest = max(len(request.prompt_ids) for request in requests)
    # Sharing a slot saves reading the prompt again, but has each row skip over the others' tokens.
    largest = min(max(map(len, groups)), max_rows)
    worth_sharing = min(math.ceil(longest / new_tokens), _MOST_PLACES)
    places = max(count for count in range(1, worth_sharing + 1) if largest % count == 0)
    slots = min(max_rows // places, sum(math.ceil(len(group) / places) for group in groups))
    pieces = [group[start : start + largest] for group in groups for start in range(0, len(group), largest)]
    pieces.sort(key=lambda piece: len(requests[piece[0]].prompt_ids))
    return Cache(slots, places, longest + places * new_tokens, device), deque(pieces)


def _admit(
    requests: Sequence[Request], waiting: deque[list[int]], cache: Cache, rows: dict[int, ActiveSequence]
) -> list[list[ActiveSequence]]:
    groups = []
    while waiting and cache.has_room(len(waiting[0])):
        indices = waiting.popleft()
        prompt = requests[indices[0]].prompt_ids
        for index, seat in zip(indices, cache.admit(len(prompt), len(indices)), strict=True):
            rows[index] = ActiveSequence(prompt, seat, random.Random(requests[index].seed))
        groups.append([rows[index] for index in indices])
    return groups


def _append_tokens(rows: Sequence[ActiveSequence], logits: Tensor, sampling: Sampling) -> None:
    penalised = logits
    if sampling.repetition_penalty != 1:
        penalised = penalise_repeats(logits, [(*row.prompt, *row.tokens) for row in rows], sampling.repetition_penalty)
    tokens, log_probs = choose(penalised, [row.random.random() for row in rows], sampling)
    if not sampling.is_unfiltered:
        chosen = torch.tensor(tokens, device=logits.device)[:, None]
        log_probs = log_probs_of(chosen, logits, sampling.temperature)[:, 0].tolist()
    for row, token, log_prob in zip(rows, tokens, log_probs, strict=True):
        row.tokens.append(token)
        row.log_probs.append(log_prob)
