"""Means and paired differences whose 95% intervals allow for both the choice of prompts and the training seed."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from scipy import stats

from exp.evaluation.intervals import Summary, within_unit

Scores = Mapping[Any, float]  # of one run, by prompt


def estimate(seeds: Sequence[Scores], baseline_seeds: Sequence[Scores] = ()) -> Summary:
    """The mean over the prompts that all runs scored, less the baseline's on the same prompts.

    The variance is the sum of that over prompts and, for each side with several seeds, that over its seeds. The two
    overlap a little, so it errs on the wide side. The degrees of freedom are Welch and Satterthwaite's.
    """
    prompts = [prompt for prompt in seeds[0] if all(prompt in run for run in (*seeds, *baseline_seeds))]
    if not prompts:
        return Summary(mean=None, low=None, high=None, n=0)

    def mean_at(prompt: Any, side: Sequence[Scores]) -> float:
        return statistics.fmean(run[prompt] for run in side) if side else 0.0

    by_prompt = [mean_at(prompt, seeds) - mean_at(prompt, baseline_seeds) for prompt in prompts]
    by_seed = [
        [statistics.fmean(run[prompt] for prompt in prompts) for run in side] for side in (seeds, baseline_seeds)
    ]
    mean = statistics.fmean(by_prompt)
    if len(prompts) < 2:
        return Summary(mean=mean, low=None, high=None, n=1)
    parts = [(_variance_of_mean(values), len(values) - 1) for values in (by_prompt, *by_seed) if len(values) > 1]
    variance, spread = sum(part for part, _ in parts), sum(part**2 / freedom for part, freedom in parts)
    margin = float(stats.t.ppf(0.975, variance**2 / spread)) * variance**0.5 if spread else 0.0
    return Summary(mean=mean, low=mean - margin, high=mean + margin, n=len(prompts))


def estimate_score(seeds: Sequence[Scores]) -> Summary:
    """As opposed to a difference."""
    return within_unit(estimate(seeds), (score for run in seeds for score in run.values()))


def verdict(difference: Summary, more_is_better: bool = True) -> str:
    if difference["low"] is None or difference["high"] is None:
        return "too few shared prompts"
    if difference["low"] <= 0 <= difference["high"]:
        return "no clear difference"
    return "better" if (difference["low"] > 0) == more_is_better else "worse"


def _variance_of_mean(values: Sequence[float]) -> float:
    mean = statistics.fmean(values)
    return sum((value - mean) ** 2 for value in values) / (len(values) - 1) / len(values)
