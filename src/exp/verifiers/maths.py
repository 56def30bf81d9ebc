"""Whether an answer equals the right one.

math-verify compares the values. The code here finds the expression to give it, and says why wherever it is stricter.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

from exp.verifiers.markup import bare, boxed, boxes, is_balanced, with_plain_decimals, without_fonts
from exp.verifiers.numbers import BOUND, CHANGES_THE_VALUE, NUMBER, UNITS, around_number, has_leading_zeros
from exp.verifiers.tolerance import is_relatively_close
from exp.verifiers.units import are_different_units, names_a_unit

_WORD = re.compile(r"(?<![\\a-zA-Z])(?!(?:and|sqrt|sin|cos|tan|log|exp|inf|infinity)\b)[^\W\d_]{3,}")
_CODE = re.compile(r"0\d+|\d+(-\d+){2,}|\d+(/\d+){2,}|\d+(:\d\d)+( ?[ap]\.?m)?")
_FRACTION = re.compile(r"-? ?(\d+/\d+|\d* ?\\frac ?\{?-?\d+\}? ?\{?\d+\}?)")
_WRITTEN_OUT = re.compile(rf"\(?[-+]? ?(?!.*/)({NUMBER.pattern}|10\^(\d+|\{{-?\d+\}}))\)?")
_BASE = re.compile(r"\d\)?_\{?(\d+)\}?$")
_INLINE = re.compile(r"(?<!\\)\$(.+?)(?<!\\)\$|\\\((.+?)\\\)|\*\*(.+?)\*\*")
_PERCENT = re.compile(r"\\?%|\bper ?cent\b")
_VALUE_END = re.compile(r"[\d})\]]|\\pi\b")
_SET_AS_TEXT = re.compile(r"( ?/? ?\\(text\w*|mathrm|mbox)\{(?! ?[eixyz] ?\})([^\d{}\\]|(?<=\^)\d)+\}(\^\{?-?\d\}?)?)+")
# Its own list of units would take the variables off 3ab and 2t.
_LATEX = LatexExtractionConfig(
    boxed_match_priority=0, normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
)


@dataclass(frozen=True)
class _Quantity:
    value: str
    before: str = ""
    unit: str = ""

    @property
    def is_percent(self) -> bool:
        return bool(_PERCENT.search(self.unit))


def is_same(answer: str, gold: str, as_text: bool = False, leading_zeros: str = "keep") -> bool:
    if leading_zeros == "ignore":
        answer, gold = _without_leading_zeros(answer), _without_leading_zeros(gold)
    if _as_text(answer) == _as_text(gold):
        return True
    if as_text or _is_hedged(answer):
        return False
    answer, gold = _expression(answer), _expression(gold)
    if _compact(gold) in (_compact(answer), _as_ratio(_compact(answer))):
        return bool(answer)
    if _CODE.fullmatch(_compact(gold)) or not is_balanced(answer):  # dates, times and codes only look like maths
        return False
    given, wanted = _quantity(answer), _quantity(gold)
    if "\\" not in gold and not names_a_unit(wanted.unit) and _are_other_names(given.unit, wanted.unit):
        return False  # outside LaTeX, the word is part of the answer: 5 dogs are not 5 cats
    return _is_same_quantity(given, wanted)


def _is_same_quantity(answer: _Quantity, gold: _Quantity) -> bool:
    if _is_prose(gold.value) or _are_other_names(answer.before, gold.before):
        return False
    if are_different_units(answer.unit, gold.unit):
        return False
    bases = {base[1] for one in (answer, gold) if (base := _BASE.search(one.value))}
    if len(bases) > 1:  # math-verify drops the base of a numeral
        return False
    value, is_number = answer.value, NUMBER.fullmatch(gold.value) and "/" not in gold.value
    if is_number:
        *steps, value = map(str.strip, value.split("="))
        if not (_lead_to(steps, value) and _is_worked_out(value, gold)):
            return False
    if answer.is_percent == gold.is_percent:
        return _verify(value, gold.value)
    if gold.is_percent:
        return _verify(value, gold.value) or _verify(value, _hundredth(gold.value))
    is_share = re.match(r"-?0?\.|-?\\frac|-?\d+/", gold.value)  # of which 0.5% would be a hundredth
    return _verify(_hundredth(value), gold.value) or (not is_share and _verify(value, gold.value))


def _is_hedged(answer: str) -> bool:
    """Whether what stands beside a box changes it, takes it back, or offers something else."""
    if not (found := boxes(answer)):
        return False
    before, after = answer[: found[0][0]], answer[found[-1][1] :]
    is_operand = re.search(r"[-\d^/]$", before) or re.match(r"[-+^/!]\S", after)
    earlier, later = (re.sub(r"\\text|\W", " ", text).split() for text in (before, after))
    return bool(is_operand or BOUND.search(before)) or earlier[-1:] in (["not"], ["or"]) or later[:1] == ["or"]


def _expression(text: str) -> str:
    """What is boxed, or the one formula in a sentence, or else all of it."""
    text = bare(boxed(text) or text)
    formulas, words = list(_INLINE.finditer(text)), _INLINE.sub(" ", text)
    is_sentence = re.fullmatch(r"[a-zA-Z ,.:']+", words) and not CHANGES_THE_VALUE.search(words)
    before = text[: formulas[0].start()].strip() if len(formulas) == 1 else ""
    if is_sentence and before and not BOUND.search(before):
        text = bare(next(filter(None, formulas[0].groups())))
    return with_plain_decimals(_INLINE.sub(r"\1\2\3", text) if text.count("$") != 1 and "**" not in text else text)


def _quantity(text: str) -> _Quantity:
    if parts := around_number(text):
        before, number, after = parts
        name, equals, _ = text.rpartition("=")
        return _Quantity(name + equals + re.sub(r"^(-?)0+(?=\d)", r"\1", number), before, after)
    for end in _VALUE_END.finditer(text):
        value, rest = text[: end.end()], text[end.end() :]
        unit = without_fonts(rest)
        is_unit = (
            _PERCENT.fullmatch(unit) or _SET_AS_TEXT.fullmatch(rest) or (rest[:1] == " " and UNITS.fullmatch(unit))
        )
        if is_unit and is_balanced(value) and not CHANGES_THE_VALUE.search(unit):
            return _Quantity(bare(value), unit=unit)
    return _Quantity(text)


def _is_prose(text: str) -> bool:
    """math-verify reads a word as a product, so that "abc" is "cab"."""
    return bool(_WORD.search(text)) and not re.search(r"[\\+^=*]|\d[a-z/]|/\d", text)


def _are_other_names(words: str, others: str) -> bool:
    """Of the words beside a number: Apollo 11 is not Gemini 11."""
    mine, theirs = (set(re.findall(r"[^\W\d_]+", text.lower())) for text in (words, others))
    return bool(mine and theirs) and mine.isdisjoint(theirs)


def _lead_to(steps: list[str], result: str) -> bool:
    """Of an equation, math-verify reads only the last side, and so takes 17=18 for 18."""
    if steps and re.search(r"[a-zA-Z]", re.sub(r"\\(frac|times|cdot|div|sqrt|binom)", "", steps[0])):
        name, *steps = steps
        if re.search(r"\b(and|or|not)\b|[<>!]$|[,;](?![^(]*\))", name):
            return False
    return all(_verify(step, result) for step in steps)


def _is_worked_out(answer: str, gold: _Quantity) -> bool:
    """Where a plain number is wanted, a model could otherwise earn the reward by handing the sum back."""
    if _FRACTION.fullmatch(answer):
        return gold.is_percent or not float(gold.value).is_integer()
    return bool(_WRITTEN_OUT.fullmatch(answer))


def _hundredth(value: str) -> str:
    return rf"\frac{{{value}}}{{100}}"


def _verify(answer: str, gold: str) -> bool:
    given, wanted = _parsed(answer), _parsed(gold)
    return verify(wanted, given, timeout_seconds=None) and is_relatively_close(given, wanted, f"{answer} {gold}")


def _parsed(text: str) -> Any:
    """All of the text as one expression. Left to search, math-verify would pick the last of several guesses."""
    text = re.sub(r"(?<=\d)i\b", " i", text)  # it takes the i of 2i for another symbol than that of 2 i
    return parse(rf"\boxed{{{text}}}", [_LATEX], extraction_mode="first_match", parsing_timeout=None)


def _without_leading_zeros(text: str) -> str:
    return (_expression(text).lstrip("0") or "0") if has_leading_zeros(text) and not _is_hedged(text) else text


def _as_ratio(fraction: str) -> str:
    """A right answer of 3:10 may be a time or a ratio."""
    return re.sub(r"^(?:(\d+)/(\d+)|\\frac\{(\d+)\}\{(\d+)\})$", r"\1\3:\2\4", fraction)


def _as_text(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")


def _compact(text: str) -> str:
    """As text, without fonts, the brackets of a choice such as (C), or spaces but between digits."""
    text = re.sub(r"^\(?([a-z])\)$", r"\1", _as_text(without_fonts(text)))
    return re.sub(r"(?<!\d) | (?!\d)", "", text)
