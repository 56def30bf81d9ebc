"""From logits to the next token."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from exp.rollout.settings import Sampling


def penalise_repeats(logits: Tensor, histories: Sequence[Sequence[int]], penalty: float) -> Tensor:
    """As in transformers, a token counts as repeated if it is anywhere in the prompt or the completion."""
    width = max(map(len, histories))
    seen = torch.tensor([[*ids, *[ids[0]] * (width - len(ids))] for ids in histories], device=logits.device)
    scores = logits.gather(1, seen)
    return logits.scatter(1, seen, torch.where(scores < 0, scores * penalty, scores / penalty))


def choose(logits: Tensor, draws: Sequence[float], sampling: Sampling) -> tuple[list[int], list[float]]:
    """One token for each row of `logits`, given a uniform draw from [0, 1) for each; and its log-probability there.

    Inverting the cumulative distribution lets every row bring its own random stream.
    """
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
        return tokens[:, 0].tolist(), log_probs_of(tokens, logits, 0)[:, 0].tolist()
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    if sampling.top_k:
        logits = TopKLogitsWarper(sampling.top_k)(None, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(None, logits)
    if sampling.min_p:
        logits = MinPLogitsWarper(sampling.min_p)(None, logits)
    probabilities = logits.softmax(-1)
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    targets = cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:]
    if cumulative[:, -1].isnan().any():
        raise FloatingPointError("the policy's logits are NaN: training has diverged, so lower the learning rate")
    tokens = torch.searchsorted(cumulative, targets, right=True)
    return tokens[:, 0].tolist(), probabilities.gather(1, tokens)[:, 0].log().tolist()


def log_probs_of(tokens: Tensor, logits: Tensor, temperature: float) -> Tensor:
    """Under the policy's whole distribution, as the trainer scores them. `tokens` is [rows, 1]."""
    return (logits.float() / (temperature or 1)).log_softmax(-1).gather(1, tokens)
