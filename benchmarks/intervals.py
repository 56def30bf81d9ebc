"""How often the 95% intervals hold the true mean, and how wide they are beside Student's t.

python -m benchmarks.intervals [TRIALS]

At 4,000 trials and 30 or 100 prompts, scores with a declared range are covered at least 95% of the time. Without a
range most kinds reach 94%, but 30 prompts are too few for a very heavy tail: if one prompt in twenty scores far above
the rest, a fifth of the samples hold none of those, and 77% are covered.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats

from exp.rewards.ranges import NO_RANGE, SHARE, Range
from exp.tasks.intervals import Domain, estimate

SHARES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98)
SIZES = (30, 100)

Draw = Callable[[np.random.Generator, int], np.ndarray]  # each prompt's mean score


@dataclass(frozen=True)
class Case:
    draw: Draw
    mean: float
    range: Range = NO_RANGE


def shares(within: Range, samples: int = 1) -> list[Case]:
    """With several samples, prompts differ in difficulty: two samples of one have a correlation of a half."""

    def case(share: float) -> Case:
        return Case(
            lambda random, n: random.binomial(samples, random.beta(share, 1 - share, n)) / samples, share, within
        )

    return [case(share) for share in SHARES]


def _rare(random: np.random.Generator, n: int) -> np.ndarray:
    return random.random(n) + 9 * (random.random(n) < 0.05)


KINDS = {
    "0 or 1, declared": shares(SHARE),
    "0 or 1, no range": shares(NO_RANGE),
    "4 samples of 0 or 1, declared": shares(SHARE, 4),
    "4 samples of 0 or 1, no range": shares(NO_RANGE, 4),
    "Beta(0.2, 5), declared": [Case(lambda random, n: random.beta(0.2, 5, n), 0.2 / 5.2, SHARE)],
    "Beta(0.2, 5), no range": [Case(lambda random, n: random.beta(0.2, 5, n), 0.2 / 5.2)],
    "Normal": [Case(lambda random, n: random.normal(size=n), 0)],
    "Exponential": [Case(lambda random, n: random.exponential(size=n), 1)],
    "Lognormal, sigma 1": [Case(lambda random, n: random.lognormal(size=n), math.exp(0.5))],
    "Lognormal, sigma 1.5": [Case(lambda random, n: random.lognormal(0, 1.5, n), math.exp(1.125))],
    "Uniform, 9 more on 5%, declared": [Case(_rare, 0.95, Range(0, 10))],
    "Uniform, 9 more on 5%, no range": [Case(_rare, 0.95)],
}


def simulate(case: Case, n: int, is_paired: bool, trials: int) -> np.ndarray:
    """The coverage, Student's, and the two mean widths, over the trials that gave an interval.

    In a pair, the baseline gets the same score on half of the prompts, and on the rest half of a new one.
    """
    random, results = np.random.default_rng(0), []
    truth, t = case.mean / 4 if is_paired else case.mean, stats.t.ppf(0.975, n - 1)
    for _ in range(trials):
        mine = case.draw(random, n)
        theirs = np.where(random.random(n) < 0.5, mine, case.draw(random, n) / 2) if is_paired else np.zeros(n)
        runs = [dict(enumerate(scores.tolist())) for scores in (mine, theirs)]
        found = estimate(runs[:1], runs[1:] if is_paired else (), Domain(case.range))
        if (low := found["low"]) is not None and (high := found["high"]) is not None:
            values = mine - theirs
            margin = t * values.std(ddof=1) / math.sqrt(n)
            results.append([low <= truth <= high, abs(values.mean() - truth) <= margin, high - low, 2 * margin])
    return np.asarray(np.mean(results, axis=0))


def main(trials: int) -> None:
    print("| Scores | " + " | ".join(f"{kind}, {n}" for kind in ("Mean", "Paired") for n in SIZES) + " |")
    print("|---" * 5 + "|")
    for name, cases in KINDS.items():
        cells = []
        for is_paired, n in ((is_paired, n) for is_paired in (False, True) for n in SIZES):
            ours, students, width, students_width = np.transpose([simulate(c, n, is_paired, trials) for c in cases])
            cells.append(
                f"{100 * ours.min():.1f} ({100 * students.min():.0f}), {width.sum() / students_width.sum():.2f}x"
            )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 4000)
