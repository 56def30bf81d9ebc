"""Intervals for a mean over prompts, and for a paired difference. `benchmarks/intervals.py` measures their coverage.

Each side is a quantile of the Bayesian bootstrap of the mean, after one more prompt has been added at that end of the
scores' range (Gaffke, 2005). That prompt stands for the rare ones that a small sample misses. For scores
of 0 or 1 with a declared range, this is the Clopper-Pearson interval.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, TypedDict

import numpy as np
from scipy import special

from exp.rewards.ranges import NO_RANGE, SHARE, Range
from exp.runs.metrics import ROUNDING

Scores = Mapping[Any, float]  # of one run, by prompt. A mix's prompts are pairs that begin with the source.
_Variance = tuple[float, int]  # with its degrees of freedom

_FEW = 15  # prompts, whose extremes say too little of a range that is not declared


class Summary(TypedDict):
    mean: float | None
    low: float | None
    high: float | None
    n: int


@dataclass(frozen=True)
class Domain:
    """What is known of some scores before they are seen."""

    range: Range = NO_RANGE
    sources: Mapping[str, tuple[float, Range]] = field(default_factory=dict)  # a mix's, each with its share and range

    def split(self, scores: Scores) -> list[tuple[float, Range, list[float]]]:
        """The share, range and scores of each source that has any. The shares sum to 1."""
        values = defaultdict(list)
        for prompt, score in scores.items():
            values[prompt[0] if self.sources else ""].append(score)
        sources = self.sources or {"": (1.0, self.range)}
        total = sum(sources[name][0] for name in values)
        return [(sources[name][0] / total, sources[name][1], own) for name, own in values.items()]

    def mean(self, scores: Scores) -> float:
        parts = self.split(scores)
        return fmean([fmean(values) for _, _, values in parts], [share for share, _, _ in parts])


def mean_by_prompt(scores: Iterable[tuple[Any, float | None]]) -> dict[Any, float]:
    """From pairs of a prompt and one of its scores. None is no score."""
    grouped = defaultdict(list)
    for prompt, score in scores:
        if score is not None:
            grouped[prompt].append(score)
    return {prompt: fmean(own) for prompt, own in grouped.items()}


def summarise(scores_by_prompt: Iterable[Sequence[float | None]], within: Range = NO_RANGE) -> Summary:
    """Samples of one prompt are not independent, so they are averaged first and count once."""
    scored = ([score for score in scores if score is not None] for scores in scores_by_prompt)
    return estimate([dict(enumerate(fmean(scores) for scores in scored if scores))], domain=Domain(within))


def summarise_pooled(shares_by_prompt: Iterable[Sequence[tuple[float, int]]]) -> Summary:
    """Of shares, each with its count of items. The mean is over items, and the interval still over prompts.

    Items of one prompt are not independent. The ratio of the two totals is linearised (the delta method).
    """
    groups = [group for group in shares_by_prompt if group]
    totals = [fmean(share * count for share, count in group) for group in groups]
    counts = [fmean(count for _, count in group) for group in groups]
    mean, size = sum(totals) / sum(counts), fmean(counts)
    linearised = ([mean + (total - mean * count) / size] for total, count in zip(totals, counts, strict=True))
    return _clipped(summarise(linearised, SHARE), 0.0, 1.0)


def estimate(
    seeds: Sequence[Scores], baseline_seeds: Sequence[Scores] = (), domain: Domain | None = None, level: float = 0.95
) -> Summary:
    """The mean over the prompts that all runs scored, less the baseline's on the same prompts.

    A side with several seeds adds the variance between them. That overlaps the prompts', so it errs on the wide side.
    """
    domain, is_paired = domain or Domain(), bool(baseline_seeds)
    prompts = [prompt for prompt in seeds[0] if all(prompt in run for run in (*seeds, *baseline_seeds))]

    def mean_at(prompt: Any, side: Sequence[Scores]) -> float:
        return fmean([run[prompt] for run in side]) if side else 0.0

    parts = domain.split({prompt: mean_at(prompt, seeds) - mean_at(prompt, baseline_seeds) for prompt in prompts})
    summaries = [(share, _of_sample(values, within, is_paired, level)) for share, within, values in parts]
    several = [side for side in (seeds, baseline_seeds) if len(side) > 1 and prompts]
    by_seed = [[domain.mean({prompt: run[prompt] for prompt in prompts}) for run in side] for side in several]
    summary = weighted(summaries, [(np.var(m, ddof=1) / len(m), len(m) - 1) for m in by_seed], level)
    if not parts or any(within.is_open for _, within, _ in parts):
        return summary
    ends = sum(share * np.array(_ends(np.array(values), within, is_paired)) for share, within, values in parts)
    return _clipped(summary, *np.asarray(ends).tolist())


def weighted(parts: Iterable[tuple[float, Summary]], luck: Sequence[_Variance] = (), level: float = 0.95) -> Summary:
    """The mean of independent estimates, by their shares. On each side, their margins and `luck` add as variances."""
    known = [(share, part, part["mean"]) for share, part in parts if part["mean"] is not None]
    if not known:
        return Summary(mean=None, low=None, high=None, n=0)
    total, n = sum(share for share, _, _ in known), sum(part["n"] for _, part, _ in known)
    mean = fmean([centre for _, _, centre in known], [share for share, _, _ in known])

    def margin(ends: Iterable[float | None]) -> float:
        variances = list(luck)
        for (share, part, centre), end in zip(known, ends, strict=True):
            if end is not None:
                freedom = max(1, part["n"] - 1)
                variances.append(((share / total * (end - centre) / _t(freedom, level)) ** 2, freedom))
        return _welch(variances, level)

    below, above = margin(part["low"] for _, part, _ in known), margin(part["high"] for _, part, _ in known)
    if n < 2 or not below + above > 0:
        return Summary(mean=mean, low=None, high=None, n=n)
    return Summary(mean=mean, low=mean - below, high=mean + above, n=n)


def direction(difference: Summary) -> int:
    """1 if the whole interval is above 0, -1 if it is below, and otherwise 0."""
    return int((difference["low"] or 0) > ROUNDING) - int((difference["high"] or 0) < -ROUNDING)


def _of_sample(scores: Sequence[float], within: Range, is_paired: bool, level: float) -> Summary:
    values, mean, n = np.array(scores), fmean(scores), len(scores)
    if not math.isfinite(mean):
        return Summary(mean=mean, low=None, high=None, n=n)
    lowest, highest = _ends(values, within, is_paired)
    low, high = _quantile(values, lowest, (1 - level) / 2), _quantile(values, highest, (1 + level) / 2)
    if within.is_open and 1 < n < _FEW and np.ptp(values):
        margin = _t(n - 1, level) * float(values.std(ddof=1)) / math.sqrt(n)
        low, high = min(low, mean - margin), max(high, mean + margin)
    is_known = lowest < highest
    return Summary(mean=mean, low=min(low, mean) if is_known else None, high=max(high, mean) if is_known else None, n=n)


def _ends(values: np.ndarray, within: Range, is_paired: bool) -> tuple[float, float]:
    """How far a prompt that the sample missed may lie."""
    least, most = float(values.min()), float(values.max())
    if is_paired:  # what one side won on a prompt, the other may win on the next
        reach = max(within.width, -least, most)
        return -reach, reach
    if not within.is_open:
        return min(within.low, least), max(within.high, most)  # a sum that lacks a term may lie outside
    ordered, tail = np.sort(values), max(2, round(math.sqrt(len(values))))
    lean = float((most - ordered[-tail:]).mean() - (ordered[:tail] - least).mean())  # of the longer tail
    return min(least + min(lean, 0), most - within.width), max(most + max(lean, 0), least + within.width)


def _quantile(values: np.ndarray, end: float, probability: float) -> float:
    """By the Beta distribution with the bootstrap's support, mean and variance, which is exact for two values."""
    points = np.append(values, end)
    least, width = points.min(), np.ptp(points)
    if not width:
        return end
    unit = (points - least) / width
    mean, variance = unit.mean(), unit.var() / (len(unit) + 1)
    size = mean * (1 - mean) / variance - 1
    return float(least + width * special.betaincinv(mean * size, (1 - mean) * size, probability))


def _welch(variances: Sequence[_Variance], level: float) -> float:
    """The margin of a sum, with Welch and Satterthwaite's degrees of freedom."""
    if not (total := sum(variance for variance, _ in variances)) > 0:
        return 0.0
    return _t(1 / sum((variance / total) ** 2 / freedom for variance, freedom in variances), level) * math.sqrt(total)


def _t(freedom: float, level: float) -> float:
    return float(special.stdtrit(freedom, (1 + level) / 2))


def _clipped(summary: Summary, lowest: float, highest: float) -> Summary:
    if summary["low"] is None or summary["high"] is None:
        return summary
    return {**summary, "low": max(lowest, summary["low"]), "high": min(highest, summary["high"])}
