"""The report, and its tables: for people, for a spreadsheet and for programs."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from exp.report.fronts import Control, Fronts, find_fronts
from exp.report.groups import SeedGroup, align_scales, find_warnings, group_runs, grouped, level_among
from exp.report.ranking import Ranking, rank
from exp.report.runs import TOTAL, RunResults
from exp.report.settings import format_setting
from exp.report.standings import Standing, Table, answers_table, further_tables, standings
from exp.runs.files import Row
from exp.runs.folder import RunFolder
from exp.runs.terminal.results import format_summary
from exp.runs.terminal.text import duration, printable


@dataclass(frozen=True)
class RunComparison:
    groups: list[SeedGroup]
    baseline: SeedGroup
    rows: list[Row]  # one for each group
    fronts: list[Fronts]
    warnings: list[str]  # about the comparison. Each group has those of its runs.
    rankings: list[Ranking]

    @classmethod
    def of(
        cls, runs: Sequence[RunResults], baseline: RunFolder | None, reference: Mapping[str, float] | None
    ) -> "RunComparison":
        conversions = align_scales(runs)
        groups = group_runs(runs)
        alike = grouped((group for group in groups if group.scored), lambda group: group.scored[0].headline)
        commonest: list[SeedGroup] = max(alike, key=len, default=[])
        chosen = [g for g in groups if baseline in [run.folder for run in g.runs]] if baseline else commonest
        first = (chosen or groups)[0]
        rankings, warnings = rank(groups), [*conversions, *find_warnings(groups, first)]
        ranks = {number: own for ranking in rankings for number, own in ranking.ranks.items()}
        rows = [_row(group, first, groups, *ranks.get(group.number, (None, False))) for group in groups]
        return cls(groups, first, rows, find_fronts(groups, reference), warnings, rankings)

    def as_json(self) -> Row:
        return {
            "baseline": self.baseline.number,
            "groups": self.rows,
            "rankings": [
                {"measure": each.title, "places": [[group.number for group in place] for place in each.places]}
                for each in self.rankings
            ],
            "fronts": [asdict(each) for each in self.fronts],
            "warnings": [*self.warnings, *(error for group in self.groups for error in group.errors)],
        }

    def as_csv(self) -> str:
        lines = [line for row in self.rows for line in _csv_lines(row)]
        text = io.StringIO()
        writer, columns = csv.writer(text), list(dict.fromkeys(column for line in lines for column in line))
        writer.writerows([list(map(_inert_cell, cells)) for cells in [columns, *(map(n.get, columns) for n in lines)]])
        return text.getvalue()

    def verdicts(self) -> list[str]:
        if len(self.groups) > 1 and not self.rankings:
            return ["No two finished runs were scored in the same way, so none is ranked."]
        return [ranking.verdict() for ranking in self.rankings]

    def standings(self) -> list[Standing]:
        return standings(self.groups, self.rankings)

    def further_tables(self) -> list[tuple[str, Table]]:
        return further_tables(self.groups)

    def scores_tables(self) -> list[tuple[str, Table, Table]]:
        """A title, the scores and any accuracy by answer: of the held-out prompts, each source and each named set."""
        scores = self._scores_table([row["scores"] for row in self.rows])
        tables = [("Held-out scores", scores, answers_table(self.groups))]
        for part in dict.fromkeys(part for row in self.rows for part in row["parts"]):
            scores = self._scores_table([row["parts"].get(part, {}) for row in self.rows])
            answers = answers_table([group.parts[part] for group in self.groups if part in group.parts])
            tables.append((part_title(part), scores, answers))
        return tables

    def _scores_table(self, by_group: Sequence[Row]) -> Table:
        difference = f"difference from #{self.baseline.number} (paired)"
        table = [["#", "seeds", "score", "before", "after", "gain (paired)", difference, ""]]
        for row, scores in zip(self.rows, by_group, strict=True):
            for name, score in scores.items():
                lead = [str(row["number"]), str(len(row["seeds"]))] if name == TOTAL else ["", ""]
                figures = (format_summary(score[key]) for key in ("before", "after", "gain", "difference"))
                label = f"{score['is']} ({score['bound']})" if score["bound"] else score["is"]
                table.append([*lead, label, *figures, score["verdict"]])
        return table if len(self.groups) > 1 else [cells[:-2] for cells in table]


def part_title(part: str) -> str:
    kind, _, name = part.partition("/")
    return f"The source {name}" if kind == "sources" else f"The set {name}"


def fronts_table(fronts: Fronts) -> Table:
    table = [["method", "optimal points", "hypervolume", "device time", *fronts.signs]]
    for method in fronts.methods:
        optimal = f"{sum(point.is_optimal for point in method.points)} of {len(method.points)}"
        lead = [method.name, optimal, f"{method.hypervolume:.4g}", duration(method.device_seconds)]
        table.append([*lead, *map(_control, method.control.values())])
    return table


def fronts_caption(fronts: Fronts) -> str:
    reference = ", ".join(f"{name} {value:g}" for name, value in fronts.reference.items())
    return (
        f"Finished runs only. Hypervolume is measured from {reference}. For each reward: the rank correlation of "
        "its mean with its share of the preference, the range of the means, and the width of their intervals."
    )


def _control(control: Control) -> str:
    correlation, interval = (
        "-" if value is None else f"{value:.2f}" for value in (control.correlation, control.interval)
    )
    return f"corr. {correlation}, range {control.range:.2f}, width {interval}"


def _scores(group: SeedGroup, baseline: SeedGroup, groups: Sequence[SeedGroup]) -> Row:
    scores = {}
    for name in group.score_names:
        rivals = sum(each.number != baseline.number and each.compares_with(baseline, name) for each in groups)
        difference = None if group.number == baseline.number else group.against(baseline, name, level_among(rivals))
        scores[name] = {
            "is": group.scored[0].headline if name == TOTAL else name,
            "before": group.score_before(name),
            "after": group.score(name),
            "bound": group.bound(name),
            "gain": group.gain(name),
            "difference": difference and difference.summary,
            "verdict": difference.verdict if difference else "baseline",
        }
    return scores


def _row(group: SeedGroup, baseline: SeedGroup, groups: Sequence[SeedGroup], place: int | None, is_tied: bool) -> Row:
    def of_part(name: str) -> Row:
        theirs = baseline.parts.get(name, replace(baseline, runs=[]))
        return _scores(group.parts[name], theirs, [each.parts[name] for each in groups if name in each.parts])

    return {
        "number": group.number,
        "runs": [str(run.folder) for run in group.runs],
        "seeds": [run.seed for run in group.scored],
        "status": group.status,
        "device_seconds": group.device_seconds,
        "settings": group.settings,
        "scores": _scores(group, baseline, groups),
        "parts": {name: of_part(name) for name in group.parts},
        "rank": place,
        "tied": is_tied,
        "warnings": group.warnings,
        "metrics": group.metrics,
        "answers": group.answers,
    }


def _csv_lines(row: Row) -> Iterator[dict[str, Any]]:
    for score in row["scores"].values() or [{}]:
        yield _csv_line(row, score)
    for part, scores in row["parts"].items():
        yield from (_csv_line(row, {**score, "is": f"{part}/{score['is']}"}) for score in scores.values())


def _csv_figures(score: Row, *moments: str) -> dict[str, Any]:
    return {f"{m}_{key}": (score.get(m) or {}).get(key) for m in moments for key in ("mean", "low", "high", "n")}


def _csv_line(row: Row, score: Row) -> dict[str, Any]:
    figures = _csv_figures(score, "before", "after", "difference") | {"verdict": score.get("verdict")}
    lead = {"number": row["number"], "runs": "\n".join(row["runs"]), "seeds": len(row["seeds"])}
    lead |= {"status": row["status"], "device_seconds": row["device_seconds"], "score": score.get("is")}
    settings = {
        key: value if isinstance(value, int | float) else format_setting(value)
        for key, value in row["settings"].items()
    }
    beside = {"rank": row["rank"], "tied": row["tied"], "warnings": "\n".join(row["warnings"])}
    beside |= {f"metrics/{name}": mean for name, mean in row["metrics"].items()}
    return lead | figures | _csv_figures(score, "gain") | settings | beside


def _inert_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. Numbers stay numbers."""
    is_formula = isinstance(value, str) and (value[:1] in "\t\r\n" or value.lstrip().startswith(("=", "+", "-", "@")))
    return printable(f"'{value}" if is_formula and value else value) if isinstance(value, str) else value
