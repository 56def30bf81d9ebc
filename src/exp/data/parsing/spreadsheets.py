"""What spreadsheets do to a CSV of questions and answers: numbers in a country's way, errors, and a row of totals.

A number such as 1.500 is read as the column's other numbers show. One that stays in doubt is refused, until
`dataset.answer_form` settles it.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from exp.config.parts import data_key
from exp.data.rows import BadRow, LeftOut, Row

_AS_ASCII = {
    **{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)},  # the full-width forms
    **dict.fromkeys(map(ord, "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\u2019"), ord("'")),
    ord("\N{MINUS SIGN}"): ord("-"),
}
_AMOUNT = re.compile(
    r"(?P<open>\()?(?P<sign>[-+]?(?:[$€£¥][ ']?-?)?)(?P<digits>[0-9](?:[0-9.,' ]*[0-9])?)"
    r"(?P<unit>(?:[eE][-+]?[0-9]+)?(?:[ ']?(?:[%$€£]|°?[^\W\d_]+(?:/[^\W\d_]+|\^-?[0-9])*|°))?)"
    r"(?P<minus>(?(open)\)|-?))"
)
_DIGITS = {
    mark: re.compile(rf"(?:[1-9][0-9]{{0,2}}(?:[{group}' ][0-9]{{3}})+|[0-9]+)(?:[{mark}][0-9]+)?")
    for mark, group in (".,", ",.")
}
_MARKS = {"decimal_point": ".", "decimal_comma": ","}
_ERROR = re.compile(r"#(N/A|[A-Z]{3,}(/0)?[!?])")
_TOTAL = re.compile(r"(?i)\s*((grand |sub)?totals?|sum|summe|gesamt|totale|totaal|итого|合计|合計)\s*:?\s*")


def without_totals(rows: Iterable[Row]) -> Iterator[Row]:
    last = None
    for row in rows:
        if last:
            yield last
        last = row
    if last:
        cells = [cell for cell in last.values.values() if cell.strip()] if isinstance(last.values, dict) else []
        words = [cell for cell in cells if not _amount(cell)]
        is_total = len(words) == 1 < len(cells) and _TOTAL.fullmatch(words[0])
        yield last._replace(values=LeftOut("a last row of totals")) if is_total else last


def _amount(cell: Any) -> re.Match[str] | None:
    return _AMOUNT.fullmatch(cell.strip().translate(_AS_ASCII)) if isinstance(cell, str) else None


def _possible_marks(amount: re.Match[str]) -> str:
    return "".join(mark for mark, digits in _DIGITS.items() if digits.fullmatch(amount["digits"]))


class Numbers:
    """Reads a column's numbers. `cells` are all of it, and are gone through only if one number leaves a doubt."""

    def __init__(self, cells: Iterable[Any], separator: str, form: str | None) -> None:
        self._cells, self._separator, self._said = cells, separator, _MARKS.get(form or "")

    def plain(self, cell: Any, column: str) -> Any:
        cell = unicodedata.normalize("NFC", cell) if isinstance(cell, str) else cell  # macOS stores accents apart
        if isinstance(cell, str) and _ERROR.fullmatch(cell.strip()):
            raise BadRow(
                f"{column} is {cell}, a spreadsheet's error. Correct it, or set {data_key()}.answer_form=text."
            )
        if not (amount := _amount(cell)) or not (marks := _possible_marks(amount)):
            return cell
        mark = self._said or self._mark(amount, marks)
        if mark and mark not in marks:
            return cell
        if not mark or (not self._said and (amount["minus"] or " " in amount["digits"])):
            raise BadRow(
                f"{column} is {cell!r}, which can be read in more than one way. If it is one number, set "
                f"{data_key()}.answer_form=decimal_point (as in 1,500.5) or decimal_comma (1.500,5); if not, "
                f"{data_key()}.answer_form=text."
            )
        digits = re.sub("[' ]", "", amount["digits"])
        digits = digits.replace(".", "").replace(",", ".") if mark == "," else digits
        return f"{'-' * bool(amount['minus'])}{amount['sign']}{digits}{amount['unit']}".replace("'", " ")

    def _mark(self, amount: re.Match[str], marks: str) -> str | None:
        if marks == "." or not set(amount["digits"]) & set(".,"):
            return "."
        if self._shown == {","} and self._separator == ";":  # elsewhere, 3,5 may well be a list
            return ","
        if amount["open"] and marks == ",":  # a point, or an interval
            return "."
        is_grouped = not self._shown and self._separator == "," and "," in amount["digits"]
        return "." if "." in marks and (self._shown == {"."} or is_grouped) else None

    @cached_property
    def _shown(self) -> set[str]:
        """The decimal marks that some number leaves no doubt of."""
        amounts = (amount for amount in map(_amount, self._cells) if amount and not amount["open"])
        return set(map(_possible_marks, amounts)) & set(_DIGITS)
