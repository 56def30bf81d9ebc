"""Given replies: their tokens, and how well the scores of two agree with the preference between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from exp.data.chat.encoding import PromptEncoder
from exp.data.records import Text, final_message, sampled_stop, thought_of
from exp.data.rows import LeftOut, Record


@dataclass(frozen=True)
class ReplyTokenizer:
    encoder: PromptEncoder
    max_length: int
    keeps_unfinished: bool = field(default=False, kw_only=True)

    def identity(self) -> Any:
        return [type(self).__name__, self.max_length, self.keeps_unfinished]

    def describe(self) -> str:
        return f"prompts go in {self.encoder.describe()}"

    def encode(self, record: Record, columns: Sequence[str]) -> tuple[list[int], list[list[int]], bool]:
        """The prompt, the replies, and whether any was cut, as only a run of an earlier release does."""
        encoder = self.encoder.for_record(record)
        record = {**record, "prompt": encoder.prompt_before(record["prompt"], record[columns[0]])}
        prompt_ids = encoder.encode(record["prompt"])
        if (room := self.max_length - len(prompt_ids)) <= 0:
            raise LeftOut(f"prompts that fill trainer.max_length={self.max_length}")
        whole = [encoder.encode_column(record, column) for column in columns]
        is_cut = any(len(ids) > room for ids in whole)
        if not encoder.rules.cuts_replies:  # half a reply would teach the model never to finish
            if is_cut:
                raise LeftOut(f"rows longer than trainer.max_length={self.max_length}")
            if sampled_stop(record, columns[0]) == "length" and not self.keeps_unfinished:
                raise LeftOut("replies that were cut when they were sampled")
        return prompt_ids, [ids[:room] for ids in whole], is_cut


def judge_pair(record: Record, scores: dict[str, float]) -> tuple[float, dict[str, float]]:
    margin = scores["chosen"] - scores["rejected"]
    extra_length = _characters(record["chosen"]) - _characters(record["rejected"])
    metrics = {
        "accuracy": _wins(margin),
        "loss": max(-margin, 0) + math.log1p(math.exp(-abs(margin))),  # -log sigmoid, without overflow
        "margin": margin,
        "accuracy_of_longer": _wins(extra_length),
        "accuracy_of_shorter": _wins(-extra_length),
    }
    return metrics["accuracy"], metrics


def identical_replies(max_length: int) -> LeftOut:
    return LeftOut(f"replies that are the same within trainer.max_length={max_length}")


def _characters(reply: Text) -> int:
    message = final_message(reply)
    calls = (str(call["function"]) for call in message.get("tool_calls", ()))
    return sum(map(len, [message["content"], thought_of(message), *calls]))


def _wins(margin: float) -> float:
    return 0.5 if margin == 0 else float(margin > 0)
