"""Multiple choice: a row's options, however they are laid out, and which of them is right.

The options may be a list, an object of labels, or one text (MMLU, ARC, AQuA), a column each (C-Eval, WinoGrande, PIQA),
or the right answer beside wrong ones (SciQ, GPQA), which are then shuffled in a fixed way. SFT learns the right letter
in a box, after the row's rationale, unless the row has a reply of its own.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, takewhile
from string import ascii_uppercase as LETTERS
from typing import Any

from exp.config.parts import data_key
from exp.data.digests import digest
from exp.data.parsing.cells import as_text, is_blank, named_like, simple_name, unpacked
from exp.data.rows import BadRow, Record
from exp.errors import UserError

FORMS = {"letter": "a letter", "text": "an option's text", "from_0": "counted from 0", "from_1": "counted from 1"}

# Names as `simple_name` gives them, in order of preference.
_LISTS = ("choices", "(answer|possible)?(options|choices)|endings|mc1targets|targetscores|multiplechoice(targets)?")
_WRONG = ("(distractor|(incorrect|wrong)answer)([0-9]+|s)",)
_RIGHT = ("(correct|right)?answer",)
_KEYS = (
    "answer",
    "(answer|correct|right|gold)(answer|option|choice)?(key|id|idx|index|letter|label|num|number)?|cop",
    "groundtruth|finalanswer|target|label|solution",
)
_ONE_OPTION = re.compile(r"(op|option|choice|ending|mcanswer|answer|ans|sol|)([a-z]|[0-9]{1,2})")
_MAY_BE_OTHER = ("", "answer", "ans", "sol")  # such as the operands a and b, or two accepted answers
_LETTERED = r"[(\[]?{} ?[).:\]、\uff0e]\s*"
_KEY = re.compile(r"(?:(?i:option|choice)\s*)?[(\[]?(\w+)[).:\]]*\s*(.*)", re.DOTALL)

Picks = tuple[int, ...]  # places among the options


@dataclass(frozen=True)
class Options:
    columns: tuple[str, ...]
    texts: Sequence[str]
    labels: Sequence[str] = ()  # the file's own
    right: Picks = ()  # if the layout itself says

    @property
    def way_out(self) -> str:
        return f"If those are no options, set {data_key()}.ignore_columns=[{','.join(self.columns)}]."

    def lettered(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False))

    def are_in(self, prompt: str) -> bool:
        """Each after its letter."""
        prompt = " ".join(prompt.split())
        lines = zip(LETTERS, (" ".join(text.split()) for text in self.texts), strict=False)
        return all(text in prompt and _follows(letter, text, prompt) for letter, text in lines)

    def shuffled(self, question: str) -> "Options":
        """A layout that knows the right option tends to put it first."""
        order = sorted(range(len(self.texts)), key=lambda place: digest([question, self.texts[place]]))
        return Options(self.columns, [self.texts[n] for n in order], right=tuple(sorted(map(order.index, self.right))))

    def picked(self, key: Any, form: str) -> Picks:
        """Empty unless all of the key names options."""
        key = unpacked(key)
        if form == "letter" and isinstance(key, str) and re.fullmatch(r"[A-Z]([ ,;]*[A-Z])+", key.strip()):
            key = re.findall("[A-Z]", key)
        places = [self._place(str(getattr(one, "text", one)), form) for one in (key if type(key) is list else [key])]
        return tuple(sorted(set(places))) if all(0 <= place < len(self.texts) for place in places) else ()

    def _place(self, key: str, form: str) -> int:
        key = key.strip()
        if form == "text":
            return self.texts.index(key) if key in self.texts else _index(map(_bare, self.texts), _bare(key))
        key = unicodedata.normalize("NFKC", key)
        if form != "letter":
            return int(float(key)) - (form == "from_1") if re.fullmatch(r"[0-9]{1,2}(\.0)?", key) else -1
        label, text = match.groups() if (match := _KEY.fullmatch(key)) else ("", "")
        own = _index(self.labels, label.upper())
        place = own if own >= 0 else _index(LETTERS[: len(self.texts)], label.upper())
        return place if not text or _bare(text) == _bare(self.texts[place]) else -1


def _follows(letter: str, text: str, prompt: str) -> bool:
    marks = re.finditer(rf"(?i)\b{letter}\W{{1,5}}", prompt)  # which may take in the text's own first signs
    return any(text in prompt[mark.start() + 2 : mark.end() + len(text)] for mark in marks)


def _index(items: Iterable[str], wanted: str) -> int:
    return next((place for place, item in enumerate(items) if item == wanted), -1)


def _bare(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")


def letters_of(picks: Picks) -> str:
    return "".join(LETTERS[place] for place in picks)


def key_columns(row: Record, names: tuple[str, ...]) -> Record:
    """Those that may say which option is right."""
    return {name: row[name] for name in named_like(names, _KEYS) if not is_blank(row[name])}


def may_hold_options(names: tuple[str, ...]) -> bool:
    return bool(named_like(names, _LISTS) or named_like(names, _WRONG) or _groups(names))


def options_in(row: Record, names: tuple[str, ...]) -> Options | None:
    """Among the columns of these names."""
    for name in (name for name in named_like(names, _LISTS) if not is_blank(row[name])):
        if options := _listed(name, unpacked(row[name])):
            return _checked(options)
    if (wrong := named_like(names, _WRONG)) and (right := named_like(names, _RIGHT)):
        columns = (right[0], *(name for name in wrong if not is_blank(row[name])))
        cells = [cell if isinstance(cell := unpacked(row[name]), list) else [row[name]] for name in columns[1:]]
        return _checked(Options(columns, [row[right[0]], *chain(*cells)], right=(0,)))
    for prefix, labelled in _groups(names).items():
        options = Options(tuple(labelled.values()), [row[name] for name in labelled.values()], list(labelled))
        if not all(map(is_blank, options.texts)) and (prefix not in _MAY_BE_OTHER or _are_chosen(options, row, names)):
            return _checked(options)
    return None


@lru_cache(maxsize=64)
def _groups(names: tuple[str, ...]) -> dict[str, dict[str, str]]:
    """Columns such as option1 and option2, by their prefix and their label."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if match := _ONE_OPTION.fullmatch(simple_name(name)):
            found[match[1]][match[2].upper()] = name
    groups = {}
    for prefix, columns in found.items():
        order = LETTERS if "A" in columns or not prefix else map(str, range("0" not in columns, 26))
        if len(labels := list(takewhile(columns.__contains__, order))) > 1:
            groups[prefix] = {label: columns[label] for label in labels}
    return groups


def _are_chosen(options: Options, row: Record, names: tuple[str, ...]) -> bool:
    """Whether columns that may be something else are options. A sum of a and b may be 1, but is never B."""
    keys, texts = key_columns(row, names).values(), list(map(str, options.texts))
    if any(replace(options, texts=texts).picked(key, "letter") for key in keys):
        return True
    if len(simple_name(options.columns[0])) > 1:
        return any(re.fullmatch("-?[0-9]", str(key)) for key in keys)
    return len(texts) + any(map(str.isalpha, "".join(texts))) > 3


def _listed(name: str, cell: Any) -> Options | None:
    """None for an object of settings, which some call their options."""
    if isinstance(cell, str):
        return Options((name,), _split(cell))
    if isinstance(cell, list) and all(isinstance(one, Mapping) and "text" in one for one in cell):
        cell = {field: [one.get(field) for one in cell] for field in ("text", "label")}
    if not isinstance(cell, Mapping):
        return Options((name,), cell) if isinstance(cell, list) else None
    if isinstance(cell.get("text"), list):
        return Options((name,), cell["text"], [str(label).upper() for label in cell.get("label") or ()])
    if simple_name(name).endswith(("targets", "scores")):
        texts, marks = (cell["choices"], cell["labels"]) if "labels" in cell else (list(cell), cell.values())
        return Options((name,), texts, right=tuple(place for place, mark in enumerate(marks) if mark == 1))
    labels = sorted(cell, key=lambda label: (len(str(label)), str(label)))
    is_labelled = all(re.fullmatch(r"[A-Za-z]|[0-9]+", str(label)) for label in labels)
    return (
        Options((name,), [cell[one] for one in labels], [str(one).upper() for one in labels]) if is_labelled else None
    )


def _split(cell: str) -> list[str]:
    """At each next letter, or else at line breaks or bars."""
    texts: list[str] = []
    rest = cell.strip()
    for letter in LETTERS[1:] if re.match(_LETTERED.format("A"), rest, re.IGNORECASE) else ():
        if not (found := re.search(rf"[\s,;|](?={_LETTERED.format(letter)})", rest, re.IGNORECASE)):
            break
        texts, rest = [*texts, rest[: found.start()].rstrip(" \n,;|")], rest[found.end() :]
    return [*texts, rest] if texts else rest.splitlines() if "\n" in rest else rest.split("|")


def _checked(options: Options) -> Options:
    cells, name = list(options.texts), options.columns[0]
    while cells and is_blank(cells[-1]):  # this row has fewer than others
        cells.pop()
    if not 2 <= len(cells) <= len(LETTERS) or any(is_blank(cell) or isinstance(cell, list | dict) for cell in cells):
        raise BadRow(
            f"the options in {', '.join(options.columns)} are {options.texts!r:.80}. Make them a list of 2 to 26 "
            f"texts, none of them empty. {options.way_out}"
        )
    texts = [(str(cell) if isinstance(cell, bool) else as_text(cell, name)).strip() for cell in cells]
    while all(
        marks := [re.match(_LETTERED.format(n) + r"(?=\S)", t, re.I) for n, t in zip(LETTERS, texts, strict=False)]
    ):
        texts = [mark.string[mark.end() :] for mark in marks if mark]
    return replace(options, texts=texts, labels=options.labels[: len(texts)])


@dataclass(frozen=True)
class AnswerKey:
    """How one file names the right options. A row alone can't tell: its 2 may be an index, or an option's text."""

    column: str
    form: str
    has_several: bool

    @classmethod
    def of(cls, rows: Iterable[tuple[Record, Options]], form: str | None, table: str) -> "AnswerKey":
        """The reading that fits most rows, which are given as their `key_columns` and options."""
        forms = [form] if form in FORMS else list(FORMS)
        readings: dict[str, Counter[tuple[Picks, ...]]] = defaultdict(Counter)
        is_like_mmlu = True
        for keys, options in rows:
            is_like_mmlu &= options.columns == ("choices",) and type(keys.get("answer")) is int
            for name, key in keys.items():
                readings[name][tuple(options.picked(key, each) for each in forms)] += 1
        fits = {
            (name, each): sum(count for picks, count in readings[name].items() if picks[place])
            for name in named_like(tuple(readings), _KEYS)
            for place, each in enumerate(forms)
        }
        column, best = max(fits, key=fits.__getitem__)
        tied = [each for each in forms if fits[column, each] == fits[column, best]]
        if best == "letter" or (is_like_mmlu and tied == ["from_0", "from_1"]):
            tied = [best, *(each for each in tied[1:] if each == "text")]
        if fits[column, best] and any(len({picks[forms.index(f)] for f in tied}) > 1 for picks in readings[column]):
            raise UserError(
                f"{table}: {column} may be {' or '.join(FORMS[each] for each in tied)}, and no row tells which. "
                f"Set {' or '.join(f'{data_key()}.answer_form={each}' for each in tied)}."
            )
        return cls(column, best, any(len(picks[forms.index(best)]) > 1 for picks in readings[column]))

    def right(self, row: Record, options: Options) -> Picks:
        key = row.get(self.column)
        forms = {"letter": ("letter", "text"), "text": ("text", "letter")}.get(self.form, [self.form])
        if picks := next(filter(None, (options.picked(key, form) for form in forms if key is not None)), ()):
            return picks
        raise BadRow(
            f"{self.column} is {key!r:.60}, which names none of the options {list(options.texts)!r:.100}. Correct it, "
            f"or name the column of right answers in {data_key()}.columns.answer. {options.way_out}"
        )
