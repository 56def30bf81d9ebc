"""Runs that differ only in their seed: their score, and its paired difference from a baseline's. Searches use both."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

from exp.config.measures import Bound
from exp.config.roles import Role
from exp.report.runs import SAMPLING, TOTAL, RunResults, without
from exp.report.settings import SettingsTable, describe_settings
from exp.runs.files import Row
from exp.runs.metrics import is_own_metric
from exp.runs.warnings import gist_of
from exp.tasks.answers import accuracy_by_answer
from exp.tasks.intervals import Domain, Summary, direction, estimate

_LONGEST_LABEL = 120
_READING = ("algo._target_", "dataset.", "eval.sets.")


def score(runs: Sequence[RunResults], name: str) -> Summary:
    return estimate([run.scores(name) for run in runs], domain=_domain(runs, name))


def paired_difference(
    runs: Sequence[RunResults], baseline: Sequence[RunResults], name: str, level: float = 0.95
) -> Summary:
    both = [*runs, *baseline]
    by_text = len({run.evaluation.get("fingerprint") for run in both}) > 1
    mine, theirs = ([run.scores(name, by_text) for run in side] for side in (runs, baseline))
    return estimate(mine, theirs, _domain(both, name), level)


def gain(runs: Sequence[RunResults], name: str) -> Summary:
    """After training less before. Each seed is set against its own start."""
    pairs = [(run.scores(name), run.scores(name, rows=run.before)) for run in runs]
    gains = [
        {prompt: after[prompt] - before[prompt] for prompt in after if prompt in before} for after, before in pairs
    ]
    return estimate(gains, [dict.fromkeys(gains[0], 0.0)], _domain(runs, name))


def verdict(difference: Summary, more_is_better: bool = True) -> str:
    if difference["n"] < 2:
        return "too few shared prompts"
    return {0: "no clear difference", 1: "better", -1: "worse"}[direction(difference) * (1 if more_is_better else -1)]


def level_among(comparisons: int) -> float:
    """At which so many differences hold together at 95%, so that a large sweep doesn't find one by chance."""
    return 1 - 0.05 / max(1, comparisons)


def _domain(runs: Sequence[RunResults], name: str) -> Domain:
    """That of the first run which saved its rewards' ranges."""
    return next((run for run in runs if run.ranges), runs[0]).domain(name)


def align_scales(runs: Sequence[RunResults]) -> list[str]:
    """Runs that measured a reward's normalization all take the first one's, since rounding alone makes them differ.

    Returns what to tell the reader.
    """
    notes = []
    for name in dict.fromkeys(name for run in runs for name in run.measured):
        for first, *others in _measuring_alike(runs, name):
            for run in others:
                run.rewards[name]["measured"] = first.measured[name]
            if any(run.measured[name] != first.measured[name] for run in others):
                notes.append(
                    f"The runs measured different scales for reward.{name}. Scores and fronts are converted to that "
                    f"of {first.folder}; curves and samples keep each run's own."
                )
    return notes


def _measuring_alike(runs: Sequence[RunResults], name: str) -> list[list[RunResults]]:
    measuring = [run for run in runs if name in run.measured]
    return grouped(measuring, lambda run: without(run.score_definition(name), "measured"))


def grouped(items: Iterable[Any], key: Callable[[Any], Any]) -> list[list[Any]]:
    groups: dict[str, list[Any]] = {}
    for item in items:
        groups.setdefault(json.dumps(key(item), sort_keys=True, default=str), []).append(item)
    return list(groups.values())


@dataclass(frozen=True)
class Difference:
    summary: Summary | None
    verdict: str


@dataclass(frozen=True)
class SeedGroup:
    """Runs that differ only in their seed. It is one row of the report."""

    number: int
    runs: list[RunResults]
    settings: dict[str, Any]  # those in which the groups differ

    @cached_property
    def scored(self) -> list[RunResults]:
        """The finished runs, or else the unfinished one that has come furthest. A repeat of a seed counts once."""
        final = {run.seed: run for run in self.runs if run.is_final}
        evaluated = sorted((run for run in self.runs if run.latest), key=lambda run: len(run.metrics))
        return list(final.values()) or evaluated[-1:]

    @property
    def label(self) -> str:
        """Its settings, if they are few."""
        settings = describe_settings(self.settings)
        return settings if 0 < len(settings) <= _LONGEST_LABEL else self.name

    @property
    def name(self) -> str:
        return str(self.runs[0].folder) + (f" and {len(self.runs) - 1} more" if len(self.runs) > 1 else "")

    @property
    def errors(self) -> list[str]:
        return [f"{run.folder} is {run.status}: {run.problem}" for run in self.runs if run.problem]

    @cached_property
    def warnings(self) -> list[str]:
        """One that several of its runs gave is told once."""
        given = grouped(
            ((run, text) for run in self.runs for text in run.overview["warnings"]), lambda p: gist_of(p[1])
        )
        if len(self.runs) == 1:
            return [text for (_, text), *_ in given]
        return [f"{run.folder}{f' and {len(more)} more' if more else ''}: {text}" for (run, text), *more in given]

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Means over the seeds: of each reward if there are several, and of all that the user's code has logged."""
        rewards = {name: self.score(name)["mean"] for name in self.score_names[1:]}
        held_out, trained = (self._means(kind) for kind in ("scores", "metrics"))
        metrics = {name: mean for name, mean in rewards.items() if mean is not None}
        metrics |= {name: mean for name, mean in held_out.items() if is_own_metric(name)}
        return metrics | {f"{name} (training)": mean for name, mean in trained.items() if name not in held_out}

    @property
    def cut(self) -> float | None:
        """The share of the held-out replies that ran into the length limit."""
        return self._means("scores").get("replies/cut")

    def _means(self, kind: Literal["scores", "metrics"]) -> dict[str, float]:
        known = (pair for run in self.scored for pair in run.overview[kind].items() if pair[1] is not None)
        return {own[0][0]: fmean(value for _, value in own) for own in grouped(known, lambda pair: pair[0])}

    @cached_property
    def answers(self) -> dict[str, Row]:
        """Over the replies of all seeds. A mix has them by source."""
        return accuracy_by_answer(row for run in self.scored if not run.routes for row in run.latest)

    @property
    def status(self) -> str:
        statuses = [run.status for run in self.runs]
        counts = [f"{statuses.count(s)} {s}" if len(statuses) > 1 else s for s in dict.fromkeys(statuses)]
        unfinished = [f"scores from {run.evaluated_at.replace('-', ' ')}" for run in self.scored if not run.is_final]
        return ", ".join(counts + unfinished).replace("from before", "from before training")

    @property
    def device_seconds(self) -> float | None:
        """Of one run, on average."""
        known = [sum(run.device_seconds.values()) for run in self.scored or self.runs if run.device_seconds]
        return sum(known) / len(known) if known else None

    @property
    def score_names(self) -> list[str]:
        """A mix's rewards are shown by source alone, unless they are bounded."""
        if not self.scored:
            return []
        run = self.scored[0]
        names = [name for name in run.latest[0].get("rewards", {}) if name in run.rewards]
        return [TOTAL, *(name for name in names if len(names) > 1 and (not run.routes or self.bound(name)))]

    @cached_property
    def parts(self) -> dict[str, "SeedGroup"]:
        """As if each source or named set were all that the runs had been evaluated on."""
        names = [name for name, part in self.scored[0].parts.items() if part.latest] if self.scored else []
        return {name: replace(self, runs=[run.parts[name] for run in self.scored]) for name in names}

    def score(self, name: str) -> Summary:
        return score(self.scored, name)

    def score_before(self, name: str) -> Summary | None:
        first = self.scored[0] if self.scored else None
        return estimate([first.scores(name, rows=first.before)], domain=first.domain(name)) if first else None

    @cached_property
    def _bounds(self) -> dict[str, Bound]:
        given = self.scored[0].evaluation.get("before", {}).get("bounds", {}) if self.scored else {}
        return {name: Bound(limits["at_least"], limits["at_most"]) for name, limits in given.items()}

    def bound(self, name: str) -> str | None:
        """With its verdict over the group's seeds."""
        bound = self._bounds.get(name)
        return f"{bound.describe()}: {bound.verdict_on(self.score(name))}" if bound else None

    @cached_property
    def missed_bounds(self) -> list[str]:
        return [name for name, bound in self._bounds.items() if bound.verdict_on(self.score(name)) == "missed"]

    def more_is_better(self, name: str) -> bool:
        if bound := self._bounds.get(name):
            return bound.at_least is not None
        return name == TOTAL or self.scored[0].rewards[name]["weight"] >= 0

    def gain(self, name: str) -> Summary | None:
        """After training less before, prompt by prompt."""
        if not all(run.before and run.evaluated_at != "before" for run in self.scored):
            return None
        return gain(self.scored, name)

    def against(self, baseline: "SeedGroup", name: str, level: float = 0.95) -> Difference:
        if not (self.scored and baseline.scored):
            return Difference(None, "not evaluated yet")
        if not self.compares_with(baseline, name):
            return Difference(None, "another measure")
        difference = paired_difference(self.scored, baseline.scored, name, level)
        return Difference(difference, verdict(difference, self.more_is_better(name)))

    def compares_with(self, other: "SeedGroup", name: str) -> bool:
        runs = [*self.scored, *other.scored]
        return bool(self.scored and other.scored) and not any(run.unlike(runs[0], name) for run in runs)


def group_runs(runs: Sequence[RunResults]) -> list[SeedGroup]:
    table = SettingsTable([run.every_setting for run in runs], ignored=Role.POOLED)
    own = {run.folder: without(table.differing(run.every_setting), "seed") for run in runs}
    alike = grouped(runs, lambda run: _experiment(run, own[run.folder]) if run.settings else str(run.folder))
    return [SeedGroup(number, each, own[each[0].folder]) for number, each in enumerate(alike, 1)]


def _experiment(run: RunResults, differing: Row) -> Row:
    """A `trainer.*` field that is set to its default is the same as one that is left open."""
    recipe = {key: value for key, value in run.recipe.items() if not key.startswith("trainer.")}
    trainer = {key: value for key, value in differing.items() if key.startswith("trainer.")}
    return recipe | {key: float(value) if type(value) is int else value for key, value in trainer.items()}


def find_warnings(groups: Sequence[SeedGroup], baseline: SeedGroup) -> Iterator[str]:
    whole = list(_unlike_evaluations(groups, baseline))
    yield from whole
    for name, part in baseline.parts.items():
        unlike = _unlike_evaluations([group.parts[name] for group in groups if name in group.parts], part)
        yield from (f"{name}: {text}" for text in unlike if name.startswith("sets/") or text not in whole)
    for group in groups:
        repeats = grouped((run for run in group.runs if run.is_final), lambda run: run.seed)
        if any(run.scores(TOTAL) != last.scores(TOTAL) for *earlier, last in repeats for run in earlier):
            yield f"#{group.number} has runs of one seed whose scores differ. The last of them counts."


def _unlike_evaluations(groups: Sequence[SeedGroup], baseline: SeedGroup) -> Iterator[str]:
    compared = [g for g in groups if any(g.compares_with(baseline, name) for name in g.score_names)]
    if others := [g.number for g in compared if any(_has_other_rows(run, baseline.scored[0]) for run in g.scored)]:
        yield (
            f"The held-out sets differ, in #{', #'.join(map(str, others))} and the baseline. Their means can't be "
            "compared. The differences are over the prompts that they share."
        )
    for key in (f"eval.{name}" for name in SAMPLING):
        if len({run.settings.get(key) for group in compared for run in group.scored if run.headline == TOTAL}) > 1:
            yield f"The runs were evaluated with different {key}, which alone can make a difference."


def _has_other_rows(run: RunResults, other: RunResults) -> bool:
    """Fingerprints cover every column and the rows' order, so two files of the same questions have different ones.

    Where the same file was read in the same way, they do tell of an edit, perhaps to a column that a reward reads.
    """
    if run.evaluation.get("fingerprint") == other.evaluation.get("fingerprint"):
        return False
    reading = [{k: v for k, v in r.settings.items() if k.startswith(_READING)} for r in (run, other)]
    return run.questions != other.questions or reading[0] == reading[1]
