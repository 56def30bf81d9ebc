"""Between TRL's padded batches and the scorer's rows."""

from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from trl.trainer import utils
from trl.trainer.utils import selective_log_softmax_and_entropy

from exp.rollout.packing import Tokens, plan_packs
from exp.rollout.scorer import TokenScores, packed, score_packed

_CPU_VOCABULARY_CHUNK = 1024
FILLER = Tokens((0, 0), (0,))  # scored in place of a pack that only other ranks have


def unpadded(ids: Tensor, mask: Tensor) -> list[tuple[int, ...]]:
    return [
        tuple(token for token, real in zip(row, flags, strict=True) if real)
        for row, flags in zip(ids.tolist(), mask.tolist(), strict=True)
    ]


def padded(rows: Iterable[Tensor | None], like: Tensor) -> Tensor:
    """Rows of any lengths as one float tensor of the shape of `like`, with zeros elsewhere."""
    empty = like.new_zeros(0, dtype=torch.float32)
    values = [empty if row is None else row.float() for row in rows]
    return torch.stack([nn.functional.pad(row, (0, like.shape[1] - len(row))) for row in values])


def packs_in_step(
    rows: Sequence[Tokens], chosen: Iterable[int], budget: int, accelerator: Accelerator, at_least: int = 0
) -> list[list[int]]:
    """Packs of the chosen rows, after enough empty ones that all ranks make equally many passes.

    Every pass is a collective under ZeRO, so a rank that made fewer would leave the others waiting.
    """
    chosen = [index for index in chosen if rows[index].completion_ids]
    packs = [[chosen[i] for i in pack] for pack in plan_packs([rows[index] for index in chosen], budget)]
    most = int(accelerator.gather(torch.tensor([len(packs)], device=accelerator.device)).max())
    return [[] for _ in range(max(most, at_least) - len(packs))] + packs


def score_pack(
    model: nn.Module,
    rows: Sequence[Tokens],
    pack: list[int],
    accelerator: Accelerator,
    candidates: Sequence[Tensor] | None,
) -> list[TokenScores]:
    support = [candidates[i][: len(rows[i].completion_ids)] for i in pack] if candidates is not None else None
    # TRL's head makes several temporaries of each chunk of logits. On a CPU, small ones stay in the cache.
    chunk = _CPU_VOCABULARY_CHUNK if accelerator.device.type == "cpu" else utils._CHUNKED_LOGPROB_CHUNK_SIZE
    with accelerator.autocast(), mock.patch.object(utils, "_CHUNKED_LOGPROB_CHUNK_SIZE", chunk):
        return score_packed(model, [rows[index] for index in pack] or [FILLER], accelerator.device, support)


@torch.no_grad()
def score_rows(
    model: nn.Module,
    rows: Sequence[Tokens],
    chosen: Iterable[int],
    budget: int,
    accelerator: Accelerator,
    candidates: Sequence[Tensor] | None = None,
) -> dict[int, TokenScores]:
    scores: dict[int, TokenScores] = {}
    with packed(model):
        for pack in packs_in_step(rows, chosen, budget, accelerator):
            scores.update(zip(pack, score_pack(model, rows, pack, accelerator, candidates), strict=False))
    return scores


def without_left_padding(model: Callable[..., Any], plain_head_temperature: float | None) -> Callable[..., Any]:
    """`model` as TRL calls it, but with each row's left padding moved to its right.

    TRL passes no positions, so left padding shifts those of a model that learned them, such as GPT-2. No
    causal model can see padding on the right. With a temperature, scores come from the model's own logits.
    """

    def call(input_ids: Tensor, attention_mask: Tensor, labels: Tensor, **options: Any) -> Any:
        pads = attention_mask.argmax(1, keepdim=True)
        if "support_ids" in options:
            options["support_ids"] = _rolled(options["support_ids"], pads)
        inputs = {"input_ids": _rolled(input_ids, pads), "attention_mask": _rolled(attention_mask, pads)}
        if plain_head_temperature is None:
            output = model(**inputs, labels=_rolled(labels, pads), **options)
        else:
            output = _from_logits(
                model(**inputs, use_cache=False).logits, _rolled(labels, pads), plain_head_temperature
            )
        entropy = None if output.entropy is None else _rolled(output.entropy, -pads)
        return SimpleNamespace(log_probs=_rolled(output.log_probs, -pads), entropy=entropy, aux_loss=output.aux_loss)

    return call


def _from_logits(logits: Tensor, labels: Tensor, temperature: float) -> SimpleNamespace:
    scored = labels[:, 1:] >= 0
    log_probs, entropy = selective_log_softmax_and_entropy(logits[:, :-1] / temperature, labels[:, 1:].clamp(min=0))
    return SimpleNamespace(log_probs=log_probs * scored, entropy=entropy * scored, aux_loss=logits.new_zeros(()))


def _rolled(values: Tensor, shifts: Tensor) -> Tensor:
    """Each row moved left by its own shift, wrapping around."""
    columns = (torch.arange(values.shape[1], device=values.device) + shifts) % values.shape[1]
    return values[torch.arange(len(values), device=values.device)[:, None], columns]
