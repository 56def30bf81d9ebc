"""The accuracy for each answer, where the answers come from a small set, such as labels or the letters of options."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from exp.rewards.ranges import SHARE
from exp.runs.files import Row
from exp.tasks.intervals import summarise

_MOST_ANSWERS = 20
_FEWEST_PROMPTS = 3  # for each answer, on average


def accuracy_by_answer(rows: Iterable[Row]) -> dict[str, Row]:
    """A summary over each answer's prompts, with the share of all replies that have `given` it. Empty if many."""
    spellings: dict[str, str] = {}
    results: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    said: Counter[str] = Counter()
    for row in rows:
        if not (checked := _checked(row)):
            continue
        expected, extracted, exact = checked
        spellings.setdefault(answer := expected.casefold(), expected)
        if len(spellings) > _MOST_ANSWERS:
            return {}
        results[answer][row["prompt_id"]].append(exact)
        said[answer if exact else extracted.casefold()] += 1
    if len(results) < 2 or sum(map(len, results.values())) < _FEWEST_PROMPTS * len(results):
        return {}
    given: Counter[str | None] = Counter()
    for text, count in said.items():
        given[_answer_named(text, results)] += count
    return {
        spellings[answer]: {**summarise(results[answer].values(), SHARE), "given": given[answer] / given.total()}
        for answer in sorted(results, key=lambda answer: (len(answer) if answer.isdigit() else 0, answer))
    }


def _checked(row: Row) -> tuple[str, str, float] | None:
    """The right answer, the reply's own, and whether they agree, by the first reward that checks answers."""
    extra, metrics = row.get("extra", {}), row.get("metrics", {})
    for name in row.get("rewards", {}):
        if f"{name}/expected" in extra and f"{name}/exact" in metrics:
            return extra[f"{name}/expected"], extra.get(f"{name}/extracted", ""), metrics[f"{name}/exact"]
    return None


def _answer_named(text: str, answers: Iterable[str]) -> str | None:
    """The longest that the text begins with, after any markup: "(b) Paris" names b, and "1.5" doesn't name 1."""
    named = (a for a in answers if re.match(rf"(\\text\w*+|[^\w-])*{re.escape(a)}(?!\w|[.,/]\d)", text))
    return max(named, key=len, default=None)
