"""The training samples that the page shows of a run: those of its last step, as `exp samples` would."""

from collections.abc import Sequence
from dataclasses import dataclass

from exp.comparison.runs import Run
from exp.runs import sampled
from exp.runs.files import Row

_EXTREMES = 2  # of the best, and of the worst
_GROUP = 8
LONGEST_TEXT = 1500


@dataclass(frozen=True)
class Rollout:
    title: str
    scores: str
    prompt: list[tuple[str, str]]
    reply: list[tuple[str, str]]

    @classmethod
    def of(cls, row: Row, rank: str = "") -> "Rollout":
        prompt, reply = sampled.prompt_turns(row), [*sampled.reply_turns(row), *sampled.notes_of(row)]
        return cls(rank + sampled.describe_place(row), sampled.describe_scores(row), _short(prompt), _short(reply))


@dataclass(frozen=True)
class Rollouts:
    extremes: list[Rollout]
    group: list[Rollout]  # the one whose rewards differ most, best first


def last_rollouts(run: Run) -> Rollouts | None:
    if not run.settings or (step := sampled.last_sampled_step(run.folder)) is None:
        return None
    rows = [row for row in sampled.Selection(step, step).rows(run.folder) if row["reward"] is not None]
    if not rows:
        return None
    best, worst, _ = sampled.extremes(rows, None, _EXTREMES, _EXTREMES)
    groups = (sorted(group, key=lambda row: -row["reward"]) for group in sampled.groups_of(rows))
    widest = max(groups, key=lambda group: group[0]["reward"] - group[-1]["reward"])
    shown = widest if len(widest) <= _GROUP else widest[: _GROUP // 2] + widest[-_GROUP // 2 :]
    extremes = [*(Rollout.of(row, "Best: ") for row in best), *(Rollout.of(row, "Worst: ") for row in worst)]
    return Rollouts(extremes, list(map(Rollout.of, shown)) if len(shown) > 1 else [])


def _short(turns: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    half = LONGEST_TEXT // 2
    return [(role, text if len(text) <= LONGEST_TEXT else f"{text[:half]} … {text[-half:]}") for role, text in turns]
