"""Rewards that wait on something, as users write them."""

import asyncio
import os
import random
import signal
import threading
import time

from user_rewards import often_flat, varied

_DELAYS = random.SystemRandom()
BEGUN: dict[int, threading.Event] = {}  # by the step of the weights that sampled
CANCELLED = threading.Event()


def _delay():
    """Another in every run, if the environment allows any."""
    return _DELAYS.uniform(0, float(os.environ.get("MOST_DELAY", 0)))


async def awaited(completion_ids, log_metric):
    await asyncio.sleep(_delay())
    log_metric("tokens", sum(map(len, completion_ids)))
    return varied(completion_ids)


def quietly(completion_ids):
    time.sleep(_delay())
    return varied(completion_ids)


async def noisy(completion_ids):
    before = random.random()
    await asyncio.sleep(_delay())
    return [score + before * random.random() for score in varied(completion_ids)]


async def with_alarm(completion_ids):
    signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))  # which only the main thread may
    return varied(completion_ids)


def blocking(prompts, completion_ids, log_extra):
    time.sleep(_delay())
    log_extra("share", [len(prompts)] * len(prompts))
    return often_flat(prompts, completion_ids)


async def needs_the_next(completion_ids, trainer_state):
    """The batch from step 1 gets no score before that from step 2 is asked about, which takes an update."""
    step = trainer_state.global_step
    BEGUN.setdefault(step, threading.Event()).set()
    if step == 1:
        assert await asyncio.to_thread(BEGUN.setdefault(2, threading.Event()).wait, 60)
    return varied(completion_ids)


class Counting:
    """Its scores depend on how often it was called."""

    calls = 0

    async def __call__(self, completion_ids):
        self.calls += 1
        return [score * self.calls for score in varied(completion_ids)]

    def state_dict(self):
        return self.calls

    def load_state_dict(self, state):
        self.calls = state


async def never_for_step_1(completion_ids, trainer_state):
    if trainer_state.global_step == 1:
        try:
            await asyncio.Event().wait()
        finally:
            CANCELLED.set()
    return varied(completion_ids)
