"""Choose among a run's training samples, which stay on disk."""

import heapq
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from exp.runs.files import Row, decode, last_row, lines_from
from exp.runs.folder import RunFolder
from exp.runs.migration import upgrade_sample
from exp.runs.terminal.text import format_figure

_SHOWN = 4


def shown_samples(rows: Sequence[Row]) -> Sequence[Row]:
    """The few samples of a step that TensorBoard and the trackers get."""
    return rows[:: max(1, len(rows) // _SHOWN)]


def last_sampled_step(folder: RunFolder) -> int | None:
    return last_row(folder.samples).get("step")


@dataclass(frozen=True)
class Selection:
    first_step: int = 0
    last_step: int | None = None
    source: str | None = None
    prompt_id: int | None = None
    text: str | None = None  # in the prompt, the reply or any turn

    def rows(self, folder: RunFolder) -> Iterator[Row]:
        """Parsing is the slow part, so lines that can't match are passed over as bytes."""
        lines, marks = lines_from(folder.samples, self.first_step), self._marks()
        if self.last_step is not None:
            beyond = next(lines_from(folder.samples, self.last_step + 1), None)
            lines = itertools.takewhile(lambda line: line != beyond, lines)
        rows = map(decode, (line for line in lines if all(mark in line for mark in marks)) if marks else lines)
        weights = _weights(folder)
        return (upgrade_sample(row, weights) for row in rows if row and "completion" in row and self._matches(row))

    def _marks(self) -> list[bytes]:
        wanted = (value for value in (self.source, self.text, self.prompt_id) if value is not None)
        return [json.dumps(str(value))[1:-1].encode() for value in wanted]

    def _matches(self, row: Row) -> bool:
        if self.source not in (None, row.get("source")) or self.prompt_id not in (None, row.get("prompt_id")):
            return False
        return self.text is None or any(self.text in text for _, text in [*prompt_turns(row), *reply_turns(row)])


def score_of(row: Row, reward: str | None) -> float | None:
    score: float | None = row["rewards"].get(reward) if reward else row["reward"]
    return score


def extremes(
    rows: Iterable[Row], reward: str | None, best: int, worst: int, if_unscored: Callable[[Row], None] | None = None
) -> tuple[list[Row], list[Row], int]:
    """The best and the worst, each from the most extreme on, and how many had a score. No row is in both."""
    highest: list[tuple[float, int, Row]] = []
    lowest: list[tuple[float, int, Row]] = []
    count = 0
    for row in rows:
        if (score := score_of(row, reward)) is not None:
            count += 1
            for heap, size, entry in ((highest, best, (score, -count, row)), (lowest, worst, (-score, count, row))):
                (heapq.heappush if len(heap) < size else heapq.heappushpop)(heap, entry)
        elif if_unscored:
            if_unscored(row)
    top, bottom = ([row for _, _, row in sorted(heap, reverse=True)] for heap in (highest, lowest))
    return top, [row for row in bottom if not any(row is other for other in top)], count


def groups_of(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """A group's rows are together. Where they have no number, they share their prompt."""
    runs = itertools.groupby(rows, lambda row: (row["step"], row.get("group", row["prompt"])))
    return (list(group) for _, group in runs)


def prompt_turns(row: Row) -> list[tuple[str, str]]:
    prompt = row["prompt"]
    return [("prompt", prompt)] if isinstance(prompt, str) else list(map(_turn, prompt))


def reply_turns(row: Row) -> list[tuple[str, str]]:
    if row.get("calls"):
        return [
            *(turn for call in enumerate(row["calls"], 1) for turn in _call_turns(*call)),
            ("answer", row["completion"]),
        ]
    return list(map(_turn, row["turns"])) if row.get("turns") else [("reply", row["completion"])]


def describe_scores(row: Row) -> str:
    each = row["rewards"] if len(row["rewards"]) > 1 else {}
    scores = [("reward", row["reward"]), *each.items(), ("advantage", row.get("advantage"))]
    figures = [f"{name} {format_figure(score)}" for name, score in scores if score is not None] or ["unscored"]
    return ", ".join([*figures, *(["cut at the cap"] if row.get("stop") == "length" else [])])


def describe_place(row: Row) -> str:
    labels = {"step": "step", "source": "source", "group": "group", "prompt_id": "prompt"}
    return ", ".join(f"{label} {row[key]}" for key, label in labels.items() if row.get(key) is not None)


def notes_of(row: Row) -> list[tuple[str, str]]:
    """What the rewards and the environment said of it."""
    return [*row.get("extra", {}).items(), *([("failure", row["failure"])] if row.get("failure") else [])]


def _call_turns(number: int, call: Row) -> list[tuple[str, str]]:
    start = f"keeps {call['kept']} messages of the last call and its reply" if call["kept"] else "a new conversation"
    return [(f"call {number}", start), *map(_turn, call["messages"]), ("reply", _turn(call["reply"])[1])]


def _turn(message: Row) -> tuple[str, str]:
    parts = (message.get(key) for key in ("reasoning_content", "thinking", "content", "tool_calls"))
    texts = (part if isinstance(part, str) else json.dumps(part, ensure_ascii=False) for part in parts if part)
    return str(message.get("role")), "\n".join(texts)


def _weights(folder: RunFolder) -> dict[str, float]:
    config = folder.read_config_values()
    weights = {name: reward["weight"] for name, reward in config["reward"].items() if reward["weight"]}
    shares = config.get("preference") or [1] * len(weights)
    return {name: weight * share for (name, weight), share in zip(weights.items(), shares, strict=True)}
