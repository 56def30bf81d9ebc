"""Tell units apart, which math-verify drops: it takes 5 cm for 5 m."""

import re
from collections import Counter

# Each unit's spellings, without the s of a plural.
_UNITS = [
    *(
        f"{short}{symbol} " + " ".join(prefix + name for name in names.split())
        for symbol, names in (("m", "meter metre"), ("g", "gram"), ("l", "liter litre"))
        for short, prefix in (("", ""), ("k", "kilo"), ("d", "deci"), ("c", "centi"), ("m", "milli"), ("n", "nano"))
    ),
    *("in inch inches", "ft foot feet", "yd yard", "mi mile", "oz ounce", "lb pound", "ton tonne", "gal gallon"),
    *("ms millisecond", "s sec second", "min minute", "h hr hour", "day", "week", "month", "yr year", "am", "pm"),
    *("n newton", "j joule", "w watt", "v volt", "pa pascal", "hz hertz", "kn kilonewton", "kj kilojoule"),
    *("kw kilowatt", "c celsius coulomb", "f fahrenheit farad", "k kelvin"),
    *("usd dollar", "eur euro", "cent", "percent"),
]
_SYMBOLS = {spelling: unit.split()[0] for unit in _UNITS for spelling in unit.split()}
_SPELLINGS = {
    r"%|\bper cent\b": " percent",
    r"\b([ap])\.m\b": r"\1m",
    r"\bmph\b": "mi/h",
    r"\bkph\b": "km/h",
    r"\bcc\b": "cm^3",
    r"\bper\b": "/",
    r"\bin (?=[a-z])": "",  # as in "in all"
    r"\b(?:square|sq)\b\.? ?([a-z]+)": r"\1^2",
    r"\bcubic ([a-z]+)": r"\1^3",
    r"\bsquared\b": "^2",
    r"\bcubed\b": "^3",
}
_FACTOR = re.compile(r"(/)?\s*([a-z']+)\.?\s*(?:\^\{?(-?\d))?")


def are_different_units(words: str, others: str) -> bool:
    """Only if both are known. Any other words, such as students and people, may mean the same."""
    mine, theirs = _powers(words), _powers(others)
    return bool(mine and theirs) and mine != theirs


def names_a_unit(words: str) -> bool:
    return bool(_powers(words))


def _powers(words: str) -> Counter[str]:
    words = words.lower()
    for pattern, replacement in _SPELLINGS.items():
        words = re.sub(pattern, replacement, words)
    powers: Counter[str] = Counter()
    for divides, word, power in _FACTOR.findall(words):
        if symbol := _SYMBOLS.get(word) or _SYMBOLS.get(word.removesuffix("s")):
            powers[symbol] += -int(power or 1) if divides else int(power or 1)
    return powers
