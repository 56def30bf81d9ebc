"""The one sampler, for training and evaluation."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from exp.rollout.attention import without_cudnn
from exp.rollout.cache_size import AttentionProbe, free_memory
from exp.rollout.decode import Limits, decode
from exp.rollout.fast_layers import Forwards, folded_experts, fused_norms, replaced_forwards
from exp.rollout.fused_linears import fused_linears
from exp.rollout.generate import generate
from exp.rollout.own_cache import decode_on_own_cache
from exp.rollout.pace import STEP_BY_STEP, paces_on
from exp.rollout.prefix_cache import PrefixCache
from exp.rollout.record import OnFinish, Request, Rollout, SampleFunction
from exp.rollout.scorer import language_model
from exp.rollout.self_check import check_decoding, check_layers, check_left_padding
from exp.rollout.settings import Sampling

_PROMPTS_KEPT = 4


@dataclass(frozen=True)
class Speed:
    """The `algo.*` settings that change time and memory, but not the algorithm."""

    fast: bool
    max_rows: int  # completions in flight at once
    token_budget: int  # tokens in one forward pass
    fills_memory: bool = False  # the fast sampler then takes as many rows as fit, in place of `max_rows`
    budget_in_16_bits: int | None = None  # where weights and activations leave room for more

    @classmethod
    def on(cls, device: torch.device, fast: bool, max_rows: int | None, token_budget: int | None) -> "Speed":
        if device.type == "cpu":
            return cls(fast, max_rows or 32, token_budget or 512, budget_in_16_bits=token_budget or 1280)
        return cls(fast, max_rows or 64, token_budget or 4096, fills_memory=not max_rows)

    def for_weights(self, dtype: torch.dtype) -> "Speed":
        return (
            replace(self, token_budget=self.budget_in_16_bits)
            if self.budget_in_16_bits and dtype.itemsize == 2
            else self
        )


@dataclass
class _Kept:
    """What is worth keeping from one call to the next, while the weights stay the same."""

    model: PreTrainedModel
    forwards: Forwards | None = None
    prefixes: PrefixCache = field(default_factory=PrefixCache)
    free_bytes: int = 0  # before any prefix was kept


class Sampler:
    """Samples through transformers' `generate` until `check_fast_path` has found a quicker way for the model."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, speed: Speed, compute_dtype: torch.dtype = torch.float32
    ) -> None:
        self.tokenizer, self.speed, self.compute_dtype = tokenizer, speed, compute_dtype
        self.fast = False
        self.on_own_cache = False
        self.pace = STEP_BY_STEP
        self._may_pad = True
        self._probe: AttentionProbe | None = None

    def check_fast_path(self, model: nn.Module, longest_sequence: int) -> str | None:
        """Choose the path for this model. Returns why it isn't the fast one, if that was asked for."""
        reason = self._probe = None
        with self.inference(model) as inner:
            if self.speed.fast:
                reason = check_layers(inner, longest_sequence) or self._choose_pace(inner)
            self.fast = self.speed.fast and reason is None
            self._may_pad = self.fast or check_left_padding(inner) is None
            self.on_own_cache = bool(reason) and not check_decoding(
                inner, partial(self._decode_on_own_cache, _Kept(inner))
            )
        return reason

    def sample(
        self, model: nn.Module, requests: Sequence[Request], sampling: Sampling, sharded: bool = False
    ) -> list[Rollout]:
        """One rollout for each request, in order. Leaves the model and the global random state as they were."""
        with self.serving(model, sampling, sharded) as sample:
            return sample(requests)

    @contextmanager
    def serving(self, model: nn.Module, sampling: Sampling, sharded: bool = False) -> Iterator[SampleFunction]:
        """Calls inside share what has been computed, so the weights must not change meanwhile."""
        kept = _Kept(language_model(model))

        def sample(requests: Sequence[Request], on_finish: OnFinish | None = None) -> list[Rollout]:
            if not requests:
                return []
            with self.inference(model) as inner:
                if sampling.extra or sharded or not (self.fast or self.on_own_cache):
                    rows = self.speed.max_rows
                    return generate(inner, self.tokenizer, requests, sampling, rows, self._may_pad, synced=sharded)
                if self.fast:
                    return self._decode(kept, requests, sampling, on_finish)
                return self._decode_on_own_cache(kept, requests, sampling)

        try:
            yield sample
        finally:  # the update needs the memory, whoever still holds `sample`
            kept.forwards, kept.prefixes = None, PrefixCache()

    def _choose_pace(self, model: PreTrainedModel) -> str | None:
        problems: list[str] = []
        for pace in paces_on(model.device):
            self.pace = pace
            if problem := check_decoding(model, partial(self._decode, _Kept(model)), pace.steps):
                problems.append(problem)
                continue
            if problems:
                logging.getLogger(__name__).warning("CUDA graphs are not used, so sampling is slower: %s", problems[0])
            return None
        return problems[-1]

    def _decode(
        self, kept: _Kept, requests: Sequence[Request], sampling: Sampling, on_finish: OnFinish | None = None
    ) -> list[Rollout]:
        with self._fused(kept) as model:
            limits = self._limits(kept, requests, sampling)
            return decode(model, self.tokenizer, requests, sampling, limits, self.pace, kept.prefixes, on_finish)

    def _limits(self, kept: _Kept, requests: Sequence[Request], sampling: Sampling) -> Limits:
        model, speed, longest = kept.model, self.speed, max(len(request.prompt_ids) for request in requests)
        self._probe = probe = self._probe or AttentionProbe.of(model)
        kept.free_bytes = free = kept.free_bytes or free_memory(model.device)
        vocabulary = model.config.get_text_config().vocab_size
        rows = probe.rows_in(free, longest + sampling.max_new_tokens, vocabulary) if speed.fills_memory else None
        prefix_tokens = probe.prefix_tokens_in(free)
        if not any(request.continues for request in requests):  # only openings recur, such as a few system prompts
            prefix_tokens = min(prefix_tokens, _PROMPTS_KEPT * longest + speed.token_budget)
        return Limits(rows or speed.max_rows, speed.token_budget, prefix_tokens)

    def _decode_on_own_cache(self, kept: _Kept, requests: Sequence[Request], sampling: Sampling) -> list[Rollout]:
        with self._fused(kept) as model:
            rows, steps = self.speed.max_rows, paces_on(model.device)[0].steps
            return decode_on_own_cache(model, self.tokenizer, requests, sampling, rows, steps, self._may_pad)

    @contextmanager
    def _fused(self, kept: _Kept) -> Iterator[PreTrainedModel]:
        model = kept.model
        if kept.forwards is None:
            is_mixed = self.compute_dtype != torch.float32
            kept.forwards = fused_linears(model, self.compute_dtype if is_mixed else model.dtype) | fused_norms(model)
        with replaced_forwards(kept.forwards), folded_experts(model):
            yield model

    @contextmanager
    def inference(self, model: nn.Module) -> Iterator[PreTrainedModel]:
        inner = language_model(model)
        was_training, mixed = inner.training, self.compute_dtype != torch.float32
        inner.eval()
        try:
            with torch.no_grad(), torch.autocast(inner.device.type, self.compute_dtype, enabled=mixed), without_cudnn():
                yield inner
        finally:
            inner.train(was_training)
