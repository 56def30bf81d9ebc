"""How to sample, and when a completion is over."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from exp.rollout.record import Request, Rollout, StopReason


@dataclass(frozen=True)
class Sampling:
    """Every setting that shapes a sample. The model's own generation config adds nothing to these."""

    max_new_tokens: int
    end_ids: frozenset[int]
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    stop_strings: tuple[str, ...] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)  # further arguments for transformers' `generate`
    skip_special_tokens: bool = False  # in the text, for a stopped run whose rewards began without them

    @property
    def is_unfiltered(self) -> bool:
        """Whether tokens are drawn from the policy's whole distribution, changed by the temperature alone."""
        return not (self.top_k or self.top_p < 1 or self.min_p or self.repetition_penalty != 1 or self.extra)


def derive_seed(*parts: int) -> int:
    """A seed for one sample. On the fast path, that frees the sample from its batch and its rank."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


class Stopper:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, sampling: Sampling) -> None:
        self._tokenizer = tokenizer
        self._sampling = sampling
        # A token holds a byte at least, so a stop string spans no more tokens than it has bytes.
        self._window = max((len(stop.encode()) + 1 for stop in sampling.stop_strings), default=0)

    def reason(self, completion: Sequence[int]) -> StopReason | None:
        """Why the completion ends at its last token, if it does."""
        if completion[-1] in self._sampling.end_ids:
            return "end_token"
        if self._window:
            tail = self._tokenizer.decode(completion[-self._window :])
            if any(stop in tail for stop in self._sampling.stop_strings):
                return "stop_string"
        return "length" if len(completion) >= self._sampling.max_new_tokens else None

    def meets_own_limit(self, request: Request, completion: Sequence[int]) -> bool:
        if not (request.max_tokens or request.stop_strings):
            return False
        limits = Sampling(request.max_tokens or sys.maxsize, frozenset(), stop_strings=request.stop_strings)
        return Stopper(self._tokenizer, limits).reason(completion) is not None

    def finish(
        self,
        request: Request,
        tokens: Sequence[int],
        log_probs: Sequence[float] | None = None,
        candidates: Sequence[Sequence[int]] | None = None,
    ) -> Rollout:
        """The rollout for `tokens`, which may run on past their end."""
        length = next((n for n in range(1, len(tokens)) if self.reason(tokens[:n])), len(tokens))
        ids = tuple(tokens[:length])
        stop = self.reason(ids) or "length"
        text = self._decode(request.prompt_ids, ids[:-1] if stop == "end_token" else ids)
        if stop == "stop_string":
            text = text[: min((text.find(s) for s in self._sampling.stop_strings if s in text), default=len(text))]
        return Rollout(
            request.prompt_ids,
            ids,
            (True,) * length,
            request.group,
            stop,
            text,
            log_probs=None if log_probs is None else tuple(log_probs[:length]),
            candidates=None if candidates is None else tuple(map(tuple, candidates[:length])),
        )

    def _decode(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """Decode after the prompt's last token, since some tokenizers drop the space that a text starts with."""
        skip = self._sampling.skip_special_tokens
        decode = partial(self._tokenizer.decode, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
        anchor = decode(list(prompt[-1:]))
        if anchor != decode(list(prompt[-1:]), skip_special_tokens=True):  # after a special token, a text does start
            return decode(list(ids))
        joined = decode([*prompt[-1:], *ids])
        return joined[len(anchor) :] if joined.startswith(anchor) else decode(list(ids))
