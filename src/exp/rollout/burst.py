"""Choosing next tokens on the device. A burst is the few decoding steps that run before the host reads their tokens."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from exp.progress import made_progress
from exp.rollout.attention import on_device
from exp.rollout.cache import Seat
from exp.rollout.packing import by_prompt
from exp.rollout.record import Request
from exp.rollout.settings import Sampling, Stopper

_BLOCK = 128  # tokens of the vocabulary


@dataclass(eq=False)
class ActiveSequence:
    """A completion in flight."""

    prompt: tuple[int, ...]
    random: random.Random
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    is_over: bool = False
    seat: Seat | None = None  # in our cache, if that is the one used
    request: Request | None = None

    @property
    def continues(self) -> bool:
        return bool(self.request and self.request.continues)

    @property
    def position(self) -> int:
        """That of its newest token."""
        return len(self.prompt) + len(self.tokens) - 1


Group = list[ActiveSequence]  # with one prompt


def start_sequences(requests: Sequence[Request]) -> list[ActiveSequence]:
    return [ActiveSequence(r.prompt_ids, random.Random(r.seed), request=r) for r in requests]


def prompt_groups(rows: Sequence[ActiveSequence], largest: int) -> list[Group]:
    """Groups of at most `largest` rows, the shortest prompts first."""
    groups = [[rows[index] for index in group] for group in by_prompt(row.prompt for row in rows)]
    pieces = [group[start : start + largest] for group in groups for start in range(0, len(group), largest)]
    return sorted(pieces, key=lambda piece: len(piece[0].prompt))


class Burst:
    """Up to `steps` more tokens for each row. A row that is over, or was from the start, stays at its position."""

    def __init__(
        self, rows: Sequence[ActiveSequence], steps: int, sampling: Sampling, ends: Tensor, longest: int | None = None
    ) -> None:
        """`ends` holds the end tokens. `longest` fixes the size of the history that a repetition penalty needs."""
        self._sampling, self._ends, device = sampling, ends, ends.device
        left = [0 if row.is_over else sampling.max_new_tokens - len(row.tokens) for row in rows]
        self.steps = min(steps, max(left))
        newest = [(row.tokens or row.prompt)[-1] for row in rows]
        self.tokens, self.positions, self._left = (
            on_device(values, device) for values in (newest, [row.position for row in rows], left)
        )
        self._draws = on_device([[row.random.random() for _ in range(steps)] for row in rows], device, torch.float64)
        self._results = self._draws.new_zeros(2, len(rows), steps)  # tokens and log-probabilities, to read as one
        self._step = self.tokens.new_zeros(1)
        self._history = None
        if sampling.repetition_penalty != 1:
            width = (longest or max(row.position for row in rows)) + 2 + steps
            seen = [[*row.prompt, *row.tokens] for row in rows]
            self._history = on_device([ids[:1] * (width - len(ids)) + ids for ids in seen], device)

    def advance(self, logits: Tensor) -> None:
        """Choose each row's next token. All changes are in place, so that a recording of this can be replayed."""
        tokens, log_probs = next_tokens(logits, self._draws.index_select(1, self._step), self._history, self._sampling)
        self._results.index_copy_(2, self._step, torch.stack([tokens.double(), log_probs.double()]))
        if self._history is not None:  # whose first columns are spare
            self._history.index_copy_(1, self._step, tokens)
        self._left.sub_(1).masked_fill_((tokens == self._ends).any(-1), 0)
        self.tokens.copy_(tokens[:, 0])
        self.positions.add_(self._left > 0)
        self._step.add_(1)

    def copy_from(self, other: "Burst") -> None:
        """Hold the state of another of the same shape, in the memory that a recording reads."""
        self.steps = other.steps
        for name, tensor in vars(other).items():
            if isinstance(tensor, Tensor):
                getattr(self, name).copy_(tensor)

    def append_to(self, rows: Sequence[ActiveSequence], stopper: Stopper) -> None:
        """Append the tokens to the rows, up to where each stops. Only here does the host wait for the device."""
        for row, tokens, log_probs in zip(rows, *self._results[:, :, : self.steps].tolist(), strict=False):
            for token, log_prob in zip(tokens, log_probs, strict=True):
                if math.isnan(log_prob):
                    raise FloatingPointError(
                        "the policy's logits are NaN: training has diverged, so lower the learning rate"
                    )
                row.tokens.append(int(token))
                row.log_probs.append(log_prob)
                is_enough = row.request and stopper.meets_own_limit(row.request, row.tokens)
                row.is_over = bool(is_enough or stopper.reason(row.tokens))
                if row.is_over:
                    break
        made_progress()


def next_tokens(logits: Tensor, draws: Tensor, history: Tensor | None, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token for each row of `logits`, and its log-probability. All but the logits and the history are [rows, 1].

    `draws` are uniform in [0, 1). Inverting the cumulative distribution lets every row bring its own random stream.
    """
    scores = logits if history is None else penalised(logits, history, sampling.repetition_penalty)
    if sampling.temperature == 0:
        tokens = scores.argmax(-1, keepdim=True)
        return tokens, log_probs_of(tokens, logits, 0)
    probabilities = _filtered(scores, sampling).softmax(-1)
    tokens = _inverse_cdf(probabilities, draws)
    if sampling.is_unfiltered:
        return tokens, probabilities.gather(1, tokens).log()
    return tokens, log_probs_of(tokens, logits, sampling.temperature)


def _inverse_cdf(probabilities: Tensor, draws: Tensor) -> Tensor:
    """First the block of the vocabulary, then the token in it. One running sum over all of it is far slower."""
    vocabulary = probabilities.shape[1]
    blocks = (pad(probabilities, (0, -vocabulary % _BLOCK)) if vocabulary % _BLOCK else probabilities).unflatten(
        1, (-1, _BLOCK)
    )
    block, rest = _locate(blocks.sum(-1), draws)
    place, _ = _locate(blocks.take_along_dim(block[..., None], 1)[:, 0], rest)
    return (block * _BLOCK + place).clamp(max=vocabulary - 1)


def _locate(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Where each draw falls among the weights, and how far into that one, as a draw again."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    targets = draws * cumulative[:, -1:]
    places = torch.searchsorted(cumulative, targets, right=True).clamp(max=weights.shape[1] - 1)  # NaN would exceed it
    beyond = (cumulative.gather(1, places) - targets) / weights.gather(1, places)
    return places, (1 - beyond).clamp(0, 1 - 1e-12)


def penalised(logits: Tensor, history: Tensor, penalty: float) -> Tensor:
    """As in transformers, a token counts as repeated if it is anywhere in the prompt or the completion."""
    scores = logits.gather(1, history)
    return logits.scatter(1, history, torch.where(scores < 0, scores * penalty, scores / penalty))


def log_probs_of(tokens: Tensor, logits: Tensor, temperature: float) -> Tensor:
    """Under the policy's whole distribution, as the trainer scores them. `tokens` is [rows, 1]."""
    return (logits.float() / (temperature or 1)).log_softmax(-1).gather(1, tokens)


def _filtered(logits: Tensor, sampling: Sampling) -> Tensor:
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    if sampling.top_k:
        logits = TopKLogitsWarper(sampling.top_k)(None, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(None, logits)
    if sampling.min_p:
        logits = MinPLogitsWarper(sampling.min_p)(None, logits)
    return logits
