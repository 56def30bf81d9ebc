"""What a source of data hands over: rows that know where they came from."""

import ast
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from exp.config.rules import Rules

LARGEST_ROW = 4_000_000  # characters
DEEPEST_ROW = 32  # levels of lists and objects
ABOVE_HEADER = "lines above the header"

Kind = Literal["prompt", "demonstration", "pair"]
Record = dict[str, Any]


class BadRow(Exception):
    """Stops the run, unless the user has chosen to skip such rows. The message follows the row's place."""


class LeftOut(Exception):
    """A sound row that a filter drops. The message is the reason under which it is counted."""


def too_large() -> BadRow:
    return BadRow(f"the row is over the limit of {LARGEST_ROW:,} characters. Shorten it.")


def too_deep() -> BadRow:
    return BadRow(f"the row is nested beyond the limit of {DEEPEST_ROW} levels. Flatten it.")


class Row(NamedTuple):
    place: str  # how the user finds it
    values: Any  # a reader that can go on after a problem puts the BadRow or LeftOut here


class Written(float):
    """A number from a file, with the digits that it had there."""

    text: str

    def __new__(cls, text: str) -> "Written":
        number = super().__new__(cls, text)
        number.text = text
        return number


@dataclass(frozen=True)
class Example:
    """A record, with what the split needs to know about it."""

    record: Record
    group: str | None = None  # examples of one group stay on one side; by default, those of one prompt
    held_out: bool = False
    question: Any = None  # the prompt before something was added to it, by which other datasets know it


@dataclass(frozen=True)
class Layout:
    description: str
    read: Callable[[Record], Example]
    stop_strings: tuple[str, ...] = ()
    frame: tuple[str, str] = ("", "")  # what stands before and after the text of a prompt of one turn


@dataclass(frozen=True)
class Wanted:
    kind: Kind = "prompt"
    chat: bool = False  # whether the model takes messages


@dataclass(frozen=True)
class Table:
    """A file, or a split."""

    name: str
    rows: Callable[[], Iterable[Row]]
    identity: Callable[[], str] | None = None  # changes whenever the rows do. Without it nothing is cached.
    is_arrow: bool = False  # Arrow gives every object of a column the keys of all the others, as nulls
    separator: Callable[[], str] | None = None  # of a CSV


class Curriculum(Protocol):
    """Chooses each training prompt at the moment that it is needed. Its state is saved with every checkpoint."""

    def pose(self, record: Record, is_allowed: Callable[[Record], bool]) -> Record:
        """The record to use in place of this one."""

    def observe(self, measures: Sequence[Mapping[str, float]]) -> dict[str, float]:
        """Learn how a batch went, from what the rewards measured of each reply. Returns metrics to log."""


@dataclass(frozen=True)
class Source:
    """What a dataset's target may return in place of plain rows."""

    train: Sequence[Table]
    held_out: Sequence[Table] = ()
    layout: Callable[[Wanted], Layout] | None = None  # recognised from the columns, unless given
    one_prompt_per_group: bool = False
    most_held_out: int | None = None
    curriculum: Curriculum | None = None
    is_benchmark: bool = False  # all of its rows are held out
    variants: Callable[[Example, Kind, Rules], Sequence[Example]] | None = None  # stand in for each example, as rows


def numbered(name: str, rows: Iterable[Any]) -> Iterable[Row]:
    return (Row(f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def written_out(text: str) -> Any:
    """The list or object that this text spells, or None."""
    for parse in (json.loads, ast.literal_eval):  # pandas writes Python's form
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None
