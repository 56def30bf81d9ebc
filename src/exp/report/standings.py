"""The report's first tables: the runs in their order, with what to know beside each score, and their settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from exp.report.groups import SeedGroup
from exp.report.ranking import Measure, Ranking
from exp.report.settings import format_setting
from exp.runs.terminal.results import format_summary
from exp.runs.terminal.text import duration, format_figure, format_share

Table = list[list[str]]  # with its header

ANSWERS_CAPTION = "Accuracy for each answer, of so many prompts, and the share of all replies that gave it"
_SETTINGS_BESIDE, _METRICS_BESIDE = 2, 4  # the most columns beside the score. More get a table of their own.
_LONGEST_SETTING = 120


@dataclass(frozen=True)
class Standing:
    title: str
    groups: list[SeedGroup]
    table: Table  # with a row for each group


def standings(groups: Sequence[SeedGroup], rankings: Sequence[Ranking]) -> list[Standing]:
    ranked = {number for ranking in rankings for number in ranking.ranks}
    found = [_standing(f"Ranked by {each.title}", each.groups, groups, each) for each in rankings]
    if others := [group for group in groups if group.number not in ranked]:
        title = "Not ranked: unfinished, or scored in another way" if rankings else "Runs"
        found.append(_standing(title, others, groups, None))
    return found


def _standing(title: str, own: list[SeedGroup], every: Sequence[SeedGroup], ranking: Ranking | None) -> Standing:
    keys, measure = _keys([group.settings for group in every]), ranking.measure if ranking else Measure()
    columns: dict[str, list[str]] = {"rank": [_rank(ranking, group) for group in own]} if ranking else {}
    columns |= {"#": [str(group.number) for group in own], "run": [group.name for group in own]}
    columns["status"] = [_status(group) for group in own]
    beside = [(key, _cells(own, "settings", key, _setting)) for key in keys if len(keys) <= _SETTINGS_BESIDE]
    beside.append(("score", [_score(group, measure) for group in own]))
    if any(group.cut for group in own):
        beside.append(("replies cut", ["-" if group.cut is None else format_share(group.cut) for group in own]))
    metrics = (name for name in _metric_names(every)[:_METRICS_BESIDE] if any(name in g.metrics for g in own))
    beside += [(name, _cells(own, "metrics", name, format_figure)) for name in metrics]
    beside.append(("device time", [duration(group.device_seconds) for group in own]))
    table = zip(*([name, *cells] for name, cells in (*columns.items(), *beside)), strict=True)
    return Standing(title, own, [list(cells) for cells in table])


def _cells(groups: Sequence[SeedGroup], kind: str, key: str, show: Callable[[Any], str]) -> list[str]:
    return [show(values[key]) if key in (values := getattr(group, kind)) else "-" for group in groups]


def _rank(ranking: Ranking, group: SeedGroup) -> str:
    rank, is_tied = ranking.ranks[group.number]
    return f"{rank} (tied)" if is_tied else str(rank)


def _status(group: SeedGroup) -> str:
    missed = group.missed_bounds
    return f"{group.status}, misses its bound on {', '.join(missed)}" if missed else group.status


def _score(group: SeedGroup, measure: Measure) -> str:
    if not group.scored:
        return "-"
    figure, headline = format_summary(measure.within(group).score(measure.name)), group.scored[0].headline
    return figure if headline == "reward" else f"{figure} ({headline})"


def _setting(value: Any) -> str:
    text, half = format_setting(value), _LONGEST_SETTING // 2
    return text if len(text) <= _LONGEST_SETTING else f"{text[:half]} … {text[-half:]}"


def _keys(values: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for each in values for key in each))


def _metric_names(groups: Sequence[SeedGroup]) -> list[str]:
    """Plain names first, which are the user's. Failures that never happened are left out."""
    names = _keys([group.metrics for group in groups])
    shown = (name for name in names if "failed" not in name or any(group.metrics.get(name) for group in groups))
    return sorted(shown, key=lambda name: name.count("/"))


def further_tables(groups: Sequence[SeedGroup]) -> list[tuple[str, Table]]:
    """With their titles: the settings and the metrics for which there is no room beside the score."""
    keys, names = _keys([group.settings for group in groups]), _metric_names(groups)[_METRICS_BESIDE:]
    settings = {key: _cells(groups, "settings", key, _setting) for key in keys if len(keys) > _SETTINGS_BESIDE}
    metrics = {name: _cells(groups, "metrics", name, format_figure) for name in names}
    found = {"Settings that differ": settings, "More metrics": metrics}
    return [(title, _matrix(groups, columns)) for title, columns in found.items() if columns]


def answers_table(groups: Sequence[SeedGroup]) -> Table:
    """Empty, unless the answers come from a small set."""
    groups = [group for group in groups if group.answers]
    answers = _keys([group.answers for group in groups])
    return _matrix(groups, {answer: _cells(groups, "answers", answer, _answer) for answer in answers}) if groups else []


def _answer(summary: Mapping[str, Any]) -> str:
    given = f"given {format_share(summary['given'])}" if summary["given"] else "never given"
    return f"{format_figure(summary['mean'])} of {summary['n']}, {given}"


def _matrix(groups: Sequence[SeedGroup], columns: Mapping[str, Sequence[str]]) -> Table:
    """A row for each group, or a column for each if that is narrower."""
    if len(columns) > len(groups):
        return [["", *(f"#{group.number}" for group in groups)], *([name, *cells] for name, cells in columns.items())]
    rows = zip((str(group.number) for group in groups), *columns.values(), strict=True)
    return [["#", *columns], *map(list, rows)]
