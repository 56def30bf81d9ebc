"""From logits to the next token, without waiting for the device."""

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from exp.rollout.settings import Sampling


def next_tokens(logits: Tensor, draws: Tensor, history: Tensor | None, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token for each row of `logits`, and its log-probability. All but the logits and the history are [rows, 1].

    `draws` are uniform in [0, 1). Inverting the cumulative distribution lets every row bring its own random stream.
    """
    scores = logits if history is None else penalised(logits, history, sampling.repetition_penalty)
    if sampling.temperature == 0:
        tokens = scores.argmax(-1, keepdim=True)
        return tokens, log_probs_of(tokens, logits, 0)
    probabilities = _filtered(scores, sampling).softmax(-1)
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)
    tokens = tokens.clamp(max=logits.shape[1] - 1)  # which NaN would exceed
    if sampling.is_unfiltered:
        return tokens, probabilities.gather(1, tokens).log()
    return tokens, log_probs_of(tokens, logits, sampling.temperature)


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
