"""Filter and sort the runs' rows by any key: a row's own, a score's, a metric's or a setting's."""

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from exp.config.suggest import did_you_mean
from exp.errors import UserError
from exp.report.overview import NESTED, Overview, overview
from exp.report.settings import RunSettings, SettingsTable, format_setting
from exp.runs.folder import RunFolder

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
    "~": operator.contains,
}
_CONDITION = re.compile(rf"\s*([^!<>=~]+?)\s*({'|'.join(_OPERATORS)})\s*(.*)", re.DOTALL)
_COLUMNS = {"reward": "train_reward", "held-out": "score"}  # of the table, where the row has another name


class Selected(NamedTuple):
    row: Overview
    values: dict[str, Any]  # of the keys that were asked about. None where the run has none.


@dataclass(frozen=True)
class Condition:
    key: str
    sign: str
    wanted: str

    @classmethod
    def parse(cls, text: str) -> "Condition":
        if not (found := _CONDITION.fullmatch(text)):
            raise UserError(f"--where {text}: write it as status=failed or 'score>0.5', in quotes if it has < or >.")
        condition = cls(*found.groups())
        if condition.sign[0] in "<>" and condition.number is None:
            raise UserError(f"--where {text}: {condition.sign} needs a number.")
        return condition

    @property
    def number(self) -> float | None:
        with suppress(ValueError):
            return number if math.isfinite(number := float(self.wanted)) else None
        return None

    def holds(self, value: Any) -> bool:
        compare = _OPERATORS[self.sign]
        if self.sign != "~" and self.number is not None and (number := _as_number(self.key, value)) is not None:
            return compare(number, self.number)
        if self.sign[0] in "<>" or (value is None and self.sign == "~"):
            return False
        return compare(_as_text(value), self.wanted.casefold())


def _as_number(key: str, value: Any) -> float | None:
    if key == "warnings":
        return len(value)
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _as_text(value: Any) -> str:
    return format_setting(value).casefold()


def select(
    statuses: Mapping[RunFolder, str],
    conditions: Sequence[Condition] = (),
    sort: str | None = None,
    reverse: bool = False,
) -> list[Selected]:
    """The runs that meet all conditions. Their `settings` are those in which any of the given runs differ."""
    runs = [RunSettings.read(folder) for folder in statuses]
    table = SettingsTable(runs)
    rows = [overview(run.folder, statuses[run.folder], table.differing(run)) for run in runs]
    keys = dict.fromkeys([*filter(None, [sort]), *(condition.key for condition in conditions)])
    columns = {key: _column(key, rows, runs, table) for key in keys}
    every = (Selected(row, {key: column[n] for key, column in columns.items()}) for n, row in enumerate(rows))
    kept = [run for run in every if all(condition.holds(run.values[condition.key]) for condition in conditions)]
    if not sort:
        return kept[::-1] if reverse else kept
    known = [run for run in kept if run.values[sort] is not None]
    known.sort(key=lambda run: _order(sort, run.values[sort]), reverse=reverse)
    return known + [run for run in kept if run.values[sort] is None]


def _order(key: str, value: Any) -> tuple[bool, float, str]:
    """The largest number first, and then text from A to Z."""
    number = _as_number(key, value)
    return (True, 0, _as_text(value)) if number is None else (False, -number, "")


def _column(
    key: str, rows: Sequence[Mapping[str, Any]], runs: Sequence[RunSettings], table: SettingsTable
) -> list[Any]:
    """Each run's value. A bare name is looked for in the row, then among the scores, the metrics and the settings."""
    if (own := _COLUMNS.get(key, key)) in Overview.__annotations__.keys() - NESTED:
        return [row[own] for row in rows]
    prefix, _, rest = key.partition("/")
    for kind, name in [(prefix, rest)] if prefix in NESTED else [(kind, key) for kind in NESTED]:
        found = [table.lookup(run, name) for run in runs] if kind == "settings" else [row[kind] for row in rows]
        if not rows or any(name in values for values in found):
            return [values.get(name) for values in found]
    names = {name for row in rows for name in (*row, *row["scores"], *row["metrics"])}
    names.update(name for run in runs for name in run.saved)
    advice = did_you_mean(key, sorted(names - {key})) or " `exp ls --json` shows the keys."
    raise UserError(f"No run has a score, metric or setting named {key}.{advice}")
