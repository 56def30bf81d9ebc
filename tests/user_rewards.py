"""Rewards as users write them."""

import os
import time
from pathlib import Path


def _text(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def good_words(completions, **kwargs):
    return [_text(completion).split().count("good") / 4 for completion in completions]


def varied(completion_ids, **kwargs):
    """Nearly always differs within a group."""
    return [sum((place + 1) * token for place, token in enumerate(ids)) % 23 / 23 for ids in completion_ids]


def interrupts(completion_ids, trainer_state, **kwargs):
    """Ctrl-C, after the step that the environment names."""
    if trainer_state.global_step == int(os.environ.get("INTERRUPT_AFTER", -1)):
        raise KeyboardInterrupt
    return varied(completion_ids)


def raises_on_rank_1(completion_ids, trainer_state, **kwargs):
    if os.environ["RANK"] == "1" and trainer_state.global_step == 1:
        raise ValueError("the judge is offline")
    return varied(completion_ids)


def reports_pid(completion_ids, trainer_state, folder, **kwargs):
    if trainer_state.global_step == 1:
        (Path(folder) / f"rank{os.environ.get('RANK', 0)}.pid").write_text(str(os.getpid()))
    time.sleep(0.05)
    return varied(completion_ids)


def noisy(completion_ids, **kwargs):
    print("chatter from Python")
    os.write(2, b"chatter from C\n")
    return varied(completion_ids)


def needs_answer(completions, answer, **kwargs):
    return [float(expected in completion) for completion, expected in zip(completions, answer, strict=True)]


def constant(completions, value=1.0, **kwargs):
    return [value] * len(completions)


def too_few(completions, **kwargs):
    return [1.0]


async def asynchronous(completions):
    return [len(completion) for completion in completions]


def fading(completion_ids, trainer_state, log_metric, **kwargs):
    """Only the first group has a signal, and only in the first step. Its rank also logs a metric of its own."""
    first_rank = os.environ.get("RANK", "0") == "0"
    if first_rank:
        log_metric("extra", 1.0)
    signal = first_rank and trainer_state.global_step == 0
    return [value if signal and row < 4 else 0.5 for row, value in enumerate(varied(completion_ids))]


def skips_some(completion_ids, **kwargs):
    return [None if row % 4 == 1 else value for row, value in enumerate(varied(completion_ids))]
