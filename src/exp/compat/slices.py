"""TRL's form of a batch, a dict of padded tensors, in which the first release's trainers took it."""

from typing import Any

import torch
from torch import Tensor, nn

from exp.rollout.packing import Tokens
from exp.training.batch import Batch

Slice = dict[str, Any]

_LOG_PROBS = {"old_per_token_logps": "old_log_probs", "ref_per_token_logps": "ref_log_probs"}


def rows_of(batch: Slice) -> list[Tokens]:
    prompts, completions = (unpadded(batch[f"{part}_ids"], batch[f"{part}_mask"]) for part in ("prompt", "completion"))
    return list(map(Tokens, prompts, completions))


def own_tokens(batch: Slice) -> Tensor:
    """Which tokens of the completions are trained on."""
    return (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()


def unpadded(ids: Tensor, mask: Tensor) -> list[tuple[int, ...]]:
    return [tuple(row[real.bool()].tolist()) for row, real in zip(ids, mask, strict=True)]


def as_slice(batch: Batch, pad_id: int, replies_on_all_ranks: int) -> Slice:
    def table(rows: list[tuple[int, ...]], blank: int, side: str, width: int) -> Tensor:
        lines = [torch.tensor(row, dtype=torch.long) for row in (*rows, (blank,) * width)]
        return nn.utils.rnn.pad_sequence(lines, True, blank, side)[:-1].to(batch.mask.device)

    piece: Slice = {}
    for part, side, width in (("prompt", "left", 1), ("completion", "right", batch.mask.shape[1])):
        rows = [getattr(row, f"{part}_ids") for row in batch.rows]
        piece[f"{part}_ids"] = table(rows, pad_id, side, width)
        piece[f"{part}_mask"] = table([(1,) * len(row) for row in rows], 0, side, width)
    if not torch.equal(batch.mask, own_tokens(piece)):
        piece["tool_mask"] = batch.mask.long()
    piece |= {key: value for key, name in _LOG_PROBS.items() if (value := getattr(batch, name)) is not None}
    tokens = (batch.mean_length[0] * replies_on_all_ranks).round().long()
    return {**piece, "advantages": batch.advantages[:, 0].clone(), "num_items_in_batch": tokens}


def fields_of(piece: Slice, replies_on_all_ranks: int) -> dict[str, Any]:
    """Those of a `Batch`, as the user's code has left them."""
    mask, advantages = own_tokens(piece), piece["advantages"]
    return {
        "mask": mask,
        "advantages": advantages.view(len(mask), -1).expand_as(mask),
        "mean_length": (piece["num_items_in_batch"].clamp(min=1) / replies_on_all_ranks).expand(len(mask)),
        **{name: piece.get(key) for key, name in _LOG_PROBS.items()},
    }
