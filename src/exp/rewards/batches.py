"""Score many texts at once, each exactly as if it were alone."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from exp.models.precision import computes_in_float32
from exp.progress import made_progress
from exp.rewards.inputs import Encoding


class BatchedClassifier:
    """`at_last_token` overrules transformers, which scores a decoder's last token that isn't its padding token."""

    def __init__(self, model: PreTrainedModel, batch_size: int, at_last_token: bool, sample: Encoding) -> None:
        self._model, self._batch_size, self._at_last_token = model, batch_size, at_last_token
        alone, padded = (self._forward([sample], len(sample["input_ids"]) + pads) for pads in (0, 5))
        tolerance = 1e-5 if computes_in_float32(model) else 0.05
        self._may_pad = torch.allclose(alone, padded, rtol=tolerance, atol=tolerance)  # FNet, for one, sees padding
        if not self._may_pad:
            logging.getLogger(__name__).warning(
                "Padding changes the scores of %s, so only texts of equal length share a batch.", model.name_or_path
            )

    def logits(self, encodings: Sequence[Encoding]) -> Tensor:
        """[texts, labels]"""
        found: dict[int, Tensor] = {}
        for rows in self._batches(encodings):
            batch = [encodings[row] for row in rows]
            found.update(zip(rows, self._forward(batch, len(batch[-1]["input_ids"])), strict=True))
            made_progress()
        return torch.stack([found[row] for row in range(len(encodings))])

    def _batches(self, encodings: Sequence[Encoding]) -> Iterator[list[int]]:
        """Of similar lengths, the longest last."""
        config = self._model.config

        def must_match(row: int) -> tuple[Any, ...]:
            ids = encodings[row]["input_ids"]
            ends = ids.count(config.eos_token_id) if config.is_encoder_decoder else 0  # BART refuses unequal counts
            return ends, 0 if self._may_pad else len(ids)

        order = sorted(range(len(encodings)), key=lambda row: (must_match(row), len(encodings[row]["input_ids"])))
        for _, group in itertools.groupby(order, must_match):
            while rows := list(itertools.islice(group, self._batch_size)):
                yield rows

    @torch.no_grad()
    def _forward(self, encodings: Sequence[Encoding], width: int) -> Tensor:
        config = self._model.config.get_text_config()
        declared_pad = config.pad_token_id
        if declared_pad is None or self._at_last_token:
            last_tokens = {encoding["input_ids"][-1] for encoding in encodings}
            config.pad_token_id = next(token for token in itertools.count() if token not in last_tokens)
        try:
            return self._model(**right_padded(encodings, width, config.pad_token_id, self._model.device)).logits.float()
        finally:
            config.pad_token_id = declared_pad


def right_padded(
    encodings: Sequence[Encoding], width: int, pad_id: int, device: torch.device | None = None
) -> dict[str, Tensor]:
    rows = [{**encoding, "attention_mask": [1] * len(encoding["input_ids"])} for encoding in encodings]
    fills = {name: pad_id if name == "input_ids" else 0 for name in rows[-1]}
    return {
        name: torch.tensor([(row.get(name, []) + [fill] * width)[:width] for row in rows], device=device)
        for name, fill in fills.items()
    }
