"""The first release's pieces of a decoding loop, which took lists where today's take tensors on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from exp.rollout.attention import on_device
from exp.rollout.burst import ActiveSequence
from exp.rollout.cache import Cache, NextTokenLayout, Seat
from exp.rollout.choice import next_tokens, penalised
from exp.rollout.decode import layout_logits
from exp.rollout.settings import Sampling


class StepLayout(NextTokenLayout):
    def __init__(self, cache: Cache, seats: Sequence[Seat]) -> None:
        slots = [seat.slot for seat in seats]
        positions = [slot.prompt + (slot.used - slot.prompt) // cache.places for slot in slots]
        table = [seat.cell(cache.places) for seat in seats], [slot.prompt for slot in slots], positions
        super().__init__(cache, cache.reserve(1), *on_device(table, cache.device))


def step(model: PreTrainedModel, cache: Cache, rows: Sequence[ActiveSequence]) -> Tensor:
    ids, positions = on_device([[row.tokens[-1] for row in rows], [row.position for row in rows]], model.device)
    return layout_logits(model, ids, positions, StepLayout(cache, [row.seat for row in rows if row.seat]))


def penalise_repeats(logits: Tensor, histories: Sequence[Sequence[int]], penalty: float) -> Tensor:
    width = max(map(len, histories))
    history = [[*ids, *[ids[0]] * (width - len(ids))] for ids in histories]
    return penalised(logits, on_device(history, logits.device), penalty)


def choose(logits: Tensor, draws: Sequence[float], sampling: Sampling) -> list[int]:
    tokens, log_probs = next_tokens(logits, on_device(draws, logits.device, torch.float64)[:, None], None, sampling)
    if log_probs.isnan().any():
        raise FloatingPointError("the policy's logits are NaN")
    return tokens[:, 0].tolist()
