"""How well scores of two replies agree with the preference between them."""

import math

from exp.data.records import Text, final_message, thought_of
from exp.data.rows import LeftOut, Record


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


def same_within(max_length: int) -> LeftOut:
    return LeftOut(f"replies that are the same within trainer.max_length={max_length}")


def _characters(reply: Text) -> int:
    message = final_message(reply)
    calls = (str(call["function"]) for call in message.get("tool_calls", ()))
    return sum(map(len, [message["content"], thought_of(message), *calls]))


def _wins(margin: float) -> float:
    return 0.5 if margin == 0 else float(margin > 0)
