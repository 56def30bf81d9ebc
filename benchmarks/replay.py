"""Make a stock trainer draw the replies that exp drew, and time it."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from transformers import TrainerCallback


@contextmanager
def replaying(completions: Sequence[list[int]]) -> Iterator[None]:
    """Every draw is still made, and then replaced by the recorded token."""
    draw, columns = torch.multinomial, iter(range(max(map(len, completions))))

    def recorded(probabilities: torch.Tensor, num_samples: int) -> torch.Tensor:
        column = next(columns)
        return draw(probabilities, num_samples).new_tensor([[ids[min(column, len(ids) - 1)]] for ids in completions])

    with mock.patch("torch.multinomial", recorded):
        yield


class Timers(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append(defaultdict(float, step=-time.perf_counter()))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps[-1]["step"] += time.perf_counter()

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.steps[-1][name] += time.perf_counter() - began
