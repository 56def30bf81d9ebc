"""95% intervals over prompts."""

import statistics
from collections.abc import Iterable, Sequence
from typing import TypedDict

from scipy import stats


class Summary(TypedDict):
    mean: float | None
    low: float | None
    high: float | None
    n: int


def summarise(scores_by_prompt: Iterable[Sequence[float | None]], level: float = 0.95) -> Summary:
    """Student's t interval of the mean over prompts.

    Samples of one prompt are not independent, so they are averaged first and count once.
    """
    scored = ([score for score in scores if score is not None] for scores in scores_by_prompt)
    means = [statistics.fmean(scores) for scores in scored if scores]
    n = len(means)
    mean = statistics.fmean(means) if means else None
    if mean is None or n < 2:
        return Summary(mean=mean, low=None, high=None, n=n)
    margin = float(stats.t.ppf((1 + level) / 2, n - 1)) * statistics.stdev(means) / n**0.5
    return Summary(mean=mean, low=mean - margin, high=mean + margin, n=n)


def summarise_pooled(shares_by_prompt: Iterable[Sequence[tuple[float, int]]]) -> Summary:
    """Of shares, each with its count of items. The mean is over items, and the interval still over prompts.

    Items of one prompt are not independent. The ratio of the two totals is linearised (the delta method).
    """
    groups = [group for group in shares_by_prompt if group]
    totals = [statistics.fmean(share * count for share, count in group) for group in groups]
    counts = [statistics.fmean(count for _, count in group) for group in groups]
    mean, size = sum(totals) / sum(counts), statistics.fmean(counts)
    linearised = ([mean + (total - mean * count) / size] for total, count in zip(totals, counts, strict=True))
    return within_unit(summarise(linearised), (share for group in groups for share, _ in group))


def within_unit(summary: Summary, scores: Iterable[float | None]) -> Summary:
    """Scores that all lie between 0 and 1 are taken for a share, whose interval is cut off there."""
    if summary["low"] is None or summary["high"] is None or not all(s is None or 0 <= s <= 1 for s in scores):
        return summary
    return {**summary, "low": max(0.0, summary["low"]), "high": min(1.0, summary["high"])}


def summarise_scores(scores_by_prompt: Iterable[Sequence[float | None]]) -> Summary:
    """As opposed to differences, which may be negative whatever those in the sample are."""
    groups = list(scores_by_prompt)
    return within_unit(summarise(groups), (score for scores in groups for score in scores))
