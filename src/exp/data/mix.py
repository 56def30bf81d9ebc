"""`dataset=mix`: which source each training prompt comes from, and which rows of a shared file are whose."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from exp.config.schema import PartName, SourceConfig
from exp.data.files.locations import DataPath
from exp.data.parsing.cells import value_at
from exp.data.rows import BadRow, LeftOut, Row, Source, Table
from exp.errors import UserError

SOURCE = "exp_source"  # in a drawn record. Data often has a column `source` of its own.


def load_mix(sources: dict[PartName, SourceConfig], path: DataPath | None = None, by: str | None = None) -> Source:
    """The sources take turns, so every batch has their shares as nearly as its size allows.

    A source goes through all its rows before it repeats one. An epoch has as many prompts as all sources together. The
    held-out `reward` is the mean of the sources', weighted by their shares. RLOO, Dr. GRPO and PPO don't divide by a
    group's spread, so with them, normalize rewards that are on different scales. Mixes work with GRPO, RLOO, PPO,
    distillation and `algo=eval`.

    Args:
        sources: The datasets, by name, as in `dataset.sources.math.dataset=gsm8k`. Keys such as `system_prompt` and
            `eval_size` go under each source.
        path: One file that holds the rows of all sources.
        by: The column of that file which names each row's source, such as verl's `data_source`.
    """
    raise UserError("dataset=mix can't be read as one dataset. Choose one of its sources.")


def routed(source: Source, column: str, own: Collection[str], known: Collection[str]) -> Source:
    """The rows whose `column` holds one of `own`. A value that is in no source's is an error."""

    def rows(table: Table) -> Iterator[Row]:
        return (row._replace(values=_if_own(row.values, column, own, known)) for row in table.rows())

    def picked(table: Table) -> Table:
        identity = table.identity and partial(_identity, table, [column, sorted(own), sorted(known)])
        return replace(table, rows=partial(rows, table), identity=identity)

    return replace(source, train=[*map(picked, source.train)], held_out=[*map(picked, source.held_out)])


def _identity(table: Table, route: list[Any]) -> str:
    return str([table.identity and table.identity(), route])


def _if_own(values: Any, column: str, own: Collection[str], known: Collection[str]) -> Any:
    if isinstance(values, BadRow | LeftOut):
        return values
    if (value := value_at(values, column) if isinstance(values, Mapping) else None) is None:
        return BadRow(f"it has no {column}, which says whose row it is. Fill that in, or correct the mix's `by`.")
    if str(value) not in known:
        return BadRow(f"its {column} is {value!r:.60}, which no source takes. Add that to a source's `values`.")
    return values if str(value) in own else LeftOut("of other sources")


def epoch_order(sizes: Sequence[int], shares: Sequence[float], epoch: int, seed: int | None) -> np.ndarray:
    """Places among all sources' rows laid end to end, as many as there are rows. No `seed` leaves them unshuffled.

    The sources take turns evenly, so that every batch has their shares as nearly as it can. Each goes through all of
    its rows before it repeats one, from one epoch on into the next.
    """
    counts, starts = _counts(sum(sizes), shares), np.cumsum([0, *sizes])
    places = [
        starts[source] + _rows(size, epoch * count, count, None if seed is None else [seed, source])
        for source, (size, count) in enumerate(zip(sizes, counts, strict=True))
    ]
    turns = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    return np.concatenate(places)[np.argsort(turns, kind="stable")]


def _counts(total: int, shares: Sequence[float]) -> list[int]:
    """Whole numbers that sum to `total`, with one at least for each share."""
    exact = np.maximum(1, total * np.array(shares) / sum(shares))
    counts = exact.astype(int)
    while (excess := counts.sum() - total) != 0:
        counts[counts.argmax() if excess > 0 else (exact - counts).argmax()] -= np.sign(excess)
    return [int(count) for count in counts]


def _rows(size: int, first: int, count: int, seed: list[int] | None) -> np.ndarray:
    passes = range(first // size, (first + count - 1) // size + 1)
    # NumPy promises never to change RandomState's stream, so a resumed run draws the same after an upgrade.
    orders = [np.random.RandomState([*seed, n]).permutation(size) if seed else np.arange(size) for n in passes]
    return np.concatenate(orders)[first % size :][:count]
