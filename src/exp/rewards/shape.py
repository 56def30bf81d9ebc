"""Rewards for the shape of a reply, whatever it says."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from trl.rewards import get_repetition_penalty_reward

from exp.data.records import Text, as_messages, final_reply
from exp.rewards.protocol import CallableReward, RewardFunction
from exp.rollout.record import Rollout


class Length(RewardFunction):
    """The score is `-abs(length - target) / scale`.

    Args:
        target: The length that scores 0.
        scale: The distance from the target that costs 1.
        unit: What is counted.
    """

    shapes = True

    def __init__(
        self,
        target: NonNegativeInt = 0,
        scale: PositiveFloat = 100,
        unit: Literal["tokens", "words", "characters"] = "tokens",
    ) -> None:
        self._target, self._scale, self._unit = target, scale, unit
        self.description = f"-1 for every {scale:g} {unit}" + (f" away from {target}" if target else "")

    def __call__(self, completions: list[Text], completion_ids: list[list[int]], **_: Any) -> list[float]:
        texts = [final_reply(completion) for completion in completions]
        parts: Any = {"tokens": completion_ids, "words": map(str.split, texts), "characters": texts}[self._unit]
        return [-abs(len(part) - self._target) / self._scale for part in parts]


class Finished(RewardFunction):
    range, shapes = (0, 1), True
    description = "1 if the reply ends by itself, and 0 if it is cut at the cap"

    def own_arguments(self, rollouts: Sequence[Rollout], in_groups: bool) -> dict[str, Any]:
        return {"stops": [rollout.stop for rollout in rollouts]}

    def __call__(self, **arguments: Any) -> list[float]:
        return [float(stop != "length") for stop in arguments["stops"]]


class OwnWords(RewardFunction):
    """The score is the share of the reply's n-grams of words that are not in the prompt.

    Args:
        ngram_size: Words in an n-gram.
    """

    range, shapes = (0, 1), True

    def __init__(self, ngram_size: PositiveInt = 3) -> None:
        self._size = ngram_size
        self.description = f"the share of a reply's {ngram_size}-grams of words that are not in its prompt"

    def __call__(self, prompts: list[Text], completions: list[Text], **_: Any) -> list[float]:
        return [self._share(prompt, reply) for prompt, reply in zip(prompts, completions, strict=True)]

    def _share(self, prompt: Text, completion: Text) -> float:
        given = {ngram for message in as_messages(prompt) for ngram in self._ngrams(message.get("content") or "")}
        written = self._ngrams(final_reply(completion))
        return sum(ngram not in given for ngram in written) / len(written) if written else 1.0

    def _ngrams(self, text: str) -> list[tuple[str, ...]]:
        words = re.findall(r"\w+", text.casefold())
        return [tuple(words[start : start + self._size]) for start in range(len(words) - self._size + 1)]


def repetition(ngram_size: PositiveInt = 3, max_penalty: Annotated[float, Field(lt=0)] = -1.0) -> RewardFunction:
    """The score is `max_penalty` times the share of the reply's n-grams of tokens that are repeats.

    Args:
        ngram_size: Tokens in an n-gram.
        max_penalty: The score of a reply that is all repeats.
    """
    reward = CallableReward(get_repetition_penalty_reward(ngram_size, max_penalty))
    reward.range, reward.shapes = (max_penalty, 0), True
    reward.description = f"{max_penalty:g} times the share of repeated {ngram_size}-grams of tokens"
    return reward
