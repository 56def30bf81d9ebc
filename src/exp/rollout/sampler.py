"""The one sampler, for training and evaluation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from exp.rollout.generate import generate
from exp.rollout.record import Request, Rollout
from exp.rollout.settings import Sampling


@dataclass(frozen=True)
class Sampler:
    tokenizer: PreTrainedTokenizerBase
    max_rows: int  # completions in flight at once
    compute_dtype: torch.dtype = torch.float32

    def sample(
        self, model: PreTrainedModel | PeftModel, requests: Sequence[Request], sampling: Sampling, synced: bool = False
    ) -> list[Rollout]:
        """One rollout for each request, in order. Leaves the model and the global random state as they were."""
        inner = model.get_base_model() if isinstance(model, PeftModel) else model
        mixed = self.compute_dtype != torch.float32
        with _inference(inner), torch.autocast(inner.device.type, self.compute_dtype, enabled=mixed):
            return generate(inner, self.tokenizer, requests, sampling, self.max_rows, synced)


@contextmanager
def _inference(model: torch.nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)
