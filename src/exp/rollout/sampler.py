"""The one sampler, for training and evaluation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from exp.rollout.decode import decode
from exp.rollout.generate import generate
from exp.rollout.merged import merged_linears
from exp.rollout.record import Request, Rollout
from exp.rollout.scorer import language_model
from exp.rollout.self_check import check_architecture, check_decoding, check_left_padding
from exp.rollout.settings import Sampling


@dataclass(frozen=True)
class Speed:
    """The `algo.*` settings that change time and memory, but not the algorithm."""

    fast: bool
    max_rows: int  # completions in flight at once
    token_budget: int  # tokens in one forward pass

    @classmethod
    def on(cls, device: torch.device, fast: bool, max_rows: int | None, token_budget: int | None) -> "Speed":
        usual_rows, usual_budget = (32, 512) if device.type == "cpu" else (64, 4096)
        return cls(fast, max_rows or usual_rows, token_budget or usual_budget)


class Sampler:
    """Samples through transformers' `generate` until `fit` has shown that the fast path serves the model."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, speed: Speed, compute_dtype: torch.dtype = torch.float32
    ) -> None:
        self.tokenizer, self.speed, self.compute_dtype = tokenizer, speed, compute_dtype
        self.fast = False
        self._may_pad = True

    def fit(self, model: nn.Module, longest_sequence: int) -> str | None:
        """Choose the path for this model. Returns why it isn't the fast one, if that was asked for."""
        reason = None
        with self.inference(model) as inner:
            if self.speed.fast:
                reason = check_architecture(inner.config, longest_sequence) or check_decoding(inner)
            self.fast = self.speed.fast and reason is None
            self._may_pad = self.fast or check_left_padding(inner) is None
        return reason

    def sample(
        self, model: nn.Module, requests: Sequence[Request], sampling: Sampling, sharded: bool = False
    ) -> list[Rollout]:
        """One rollout for each request, in order. Leaves the model and the global random state as they were."""
        if not requests:
            return []
        rows = self.speed.max_rows
        with self.inference(model) as inner:
            if not self.fast or sampling.extra or sharded:
                return generate(inner, self.tokenizer, requests, sampling, rows, self._may_pad, synced=sharded)
            with merged_linears(inner):
                return decode(inner, self.tokenizer, requests, sampling, rows, self.speed.token_budget)

    @contextmanager
    def inference(self, model: nn.Module) -> Iterator[PreTrainedModel]:
        inner = language_model(model)
        was_training, mixed = inner.training, self.compute_dtype != torch.float32
        inner.eval()
        try:
            with torch.no_grad(), torch.autocast(inner.device.type, self.compute_dtype, enabled=mixed):
                yield inner
        finally:
            inner.train(was_training)
