"""Environments and tools as users write them."""

import os
import signal

from exp.environments import EpisodeFailed


class Echo:
    """Takes as many turns as its prompt has words beyond the second, and pays for each "good"."""

    def reset(self, example):
        assert not hasattr(self, "left"), "an instance served two completions"
        self.left = len(example["prompt"].split()) - 2
        return "so " + example["prompt"]

    def step(self, text):
        self.left -= 1
        return "very bad", text.count("good") + len(text) / 100, self.left == 0


class WithAlarm(Echo):
    def step(self, text):
        signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))  # which only the main thread may
        return super().step(text)


class LongerOnRank1(Echo):
    def reset(self, example):
        self.left = 1 + 2 * int(os.environ.get("RANK", 0))


class OwnOpening(Echo):
    """Episodes of one row differ in their prompts and their numbers of turns."""

    begun = 0

    def reset(self, example):
        self.left = 1 + OwnOpening.begun % 3
        OwnOpening.begun += 1
        return "very " * self.left + example["prompt"]


class Flaky(Echo):
    def step(self, text):
        if self.left % 2:
            raise EpisodeFailed("the simulator is busy")
        return None, len(text), True


class Wrong(Echo):
    def __init__(self, raises: bool = False):
        self.raises = raises

    def step(self, text):
        return 1 / 0 if self.raises else ("so", float("inf"), False)


class Repeats:
    """Observes what its row says."""

    def reset(self, example):
        self.observation = example["observation"]
        return example.get("opening")

    def step(self, text):
        return self.observation, 1, False


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b
