"""One pass over a source: check every row, make its record, and count its tokens."""

import functools
import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from exp.config.parts import data_key
from exp.config.schema import DatasetConfig
from exp.data.chat.encoding import PromptEncoder
from exp.data.digests import digest
from exp.data.overlap import keys_of
from exp.data.parsing.layouts import REPLIES_NEEDED, check_mapping, recognise
from exp.data.parsing.question_parts import Asked
from exp.data.parsing.questions import QuestionReader
from exp.data.parsing.side_columns import RowReader
from exp.data.reading import reading_of
from exp.data.records import Text
from exp.data.rows import ABOVE_HEADER, BadRow, Example, Kind, Layout, LeftOut, Record, Row, Source, Table, Wanted
from exp.data.store import Cells, Prepared, Writer, prepared, to_cells
from exp.errors import UserError
from exp.progress import made_progress

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 1000, 4_000_000  # tokenizing takes about a hundred times a text's size


class Reader(Protocol):
    """Another model that will read the prompts, such as a reward model."""

    def identity(self) -> Any: ...
    def texts(self, record: Record, completion: Text) -> list[str]: ...
    def lengths(self, inputs: Sequence[list[str]]) -> list[int]: ...


class Tokenize(Protocol):
    """Makes the columns that a trainer takes of a record, with `length` and `was_cut`.

    It may leave the record out, or make several sequences of it.
    """

    @property
    def max_length(self) -> int: ...
    def __call__(self, record: Record) -> Record | list[Record]: ...
    def identity(self) -> Any: ...
    def describe(self) -> str: ...
    def show(self, record: Record) -> list[str]: ...


@dataclass(frozen=True)
class _Checked:
    place: str
    number: int
    example: Example
    cells: Cells
    rendered: str
    for_readers: list[list[str]]
    tokens: int | None = None  # of the prompt, if it has been tokenized

    def with_columns(self, columns: Record) -> "_Checked":
        example = replace(self.example, record={**self.example.record, **columns})
        return replace(self, example=example, cells=self.cells | to_cells(columns))


def prepare(
    source: Source,
    config: DatasetConfig,
    kind: Kind,
    encoder: PromptEncoder,
    readers: Sequence[Reader],
    tokenize: Tokenize | None = None,
) -> Prepared:
    key = None
    tables = [*source.train, *source.held_out]
    if all(table.identity for table in tables):
        contents = [(table.name, table.identity and table.identity()) for table in tables], len(source.train)
        reading = config.columns, config.ignore_columns, config.skip_bad_rows, config.rules
        wording = config.prompt_template, config.completion_template, config.answer_form
        settings = config.target, config.arguments, reading, wording, config.seed, kind, data_key()  # its notes name it
        encoders = [part.identity() for part in (encoder, *readers, tokenize) if part]
        key = digest([_code(), contents, settings, encoders])[:32]
    return prepared(key, _Pass(source, config, Wanted(kind, encoder.chat), encoder, readers, tokenize).write)


@functools.cache
def _code() -> str:
    """What another version of exp prepared is not reused."""
    return digest([file.read_text(encoding="utf-8") for file in sorted(Path(__file__).parents[1].rglob("*.py"))])


class _Pass:
    def __init__(
        self,
        source: Source,
        config: DatasetConfig,
        wanted: Wanted,
        encoder: PromptEncoder,
        readers: Sequence[Reader],
        tokenize: Tokenize | None,
    ) -> None:
        self._source, self._config, self._wanted = source, config, wanted
        self._encoder, self._readers, self._tokenize = encoder, readers, tokenize
        self._layouts: list[Layout] = []
        self._left_out: Counter[str] = Counter()
        self._seen = 0  # rows of the side that is being read
        self._first_bad = ""
        self._prompt_type: type | None = None

    def write(self, writer: Writer) -> None:
        for held_out, tables in enumerate((self._source.train, self._source.held_out)):
            rows, kept, self._seen = (row for table in tables for row in self._checked_rows(table)), 0, 0
            for chunk in _chunks(rows):
                kept += len(chunk)
                columns = list(dict.fromkeys(name for row in chunk for name in row.example.record))
                writer.write([row.cells for row in chunk], self._index(chunk, bool(held_out)), columns)
            if tables and not kept:
                reasons = "".join(f" {count} left out: {reason}." for reason, count in self._left_out.items())
                raise UserError(f"{tables[0].name} has no rows to use.{reasons}")
        writer.finish(
            {
                "layout": "; ".join(dict.fromkeys(layout.description for layout in self._layouts)),
                "stop_strings": list(dict.fromkeys(stop for layout in self._layouts for stop in layout.stop_strings)),
                "frame": self._layouts[0].frame,
                "left_out": self._left_out,
            }
        )

    def _checked_rows(self, table: Table) -> Iterator[_Checked]:
        layout, questions = None, QuestionReader(self._source, table, self._config, self._wanted)
        for row in questions.rows():
            made_progress()
            self._seen += not (isinstance(row.values, LeftOut) and str(row.values) == ABOVE_HEADER)
            try:
                values = _values(row)
                if layout is None and not self._source.layout:
                    check_mapping(values, self._config.columns, table.name)
                asked = questions.read(values)
                if layout is None:
                    reader = self._reader(table, asked)
                    self._layouts.append(layout := self._layout(asked, reader))
                example = asked.worded(reader.read(layout, asked.row))
                vary = self._source.variants
                variants = vary(example, self._wanted.kind, self._config.rules) if vary else [example]
                for number, variant in enumerate(variants):
                    self._seen += number > 0
                    yield from self._checked(row.place, variant, reader)
            except LeftOut as reason:
                self._left_out[str(reason)] += 1
            except BadRow as problem:
                self._skip(row.place, problem)

    def _reader(self, table: Table, first: Asked) -> RowReader:
        return reading_of(self._config).row_reader(self._config, self._wanted.kind, table.is_arrow, first.used)

    def _layout(self, first: Asked, reader: RowReader) -> Layout:
        if self._source.layout:
            layout = self._source.layout(self._wanted)
        else:
            layout = recognise(first.row, first.mapping, self._wanted, [*first.used, *reader.obeyed(first.row)])
        frame = ("", "") if self._config.prompt_template else layout.frame
        return replace(layout, description=layout.description + first.note, frame=frame)

    def _checked(self, place: str, example: Example, row_reader: RowReader) -> list[_Checked]:
        record, prompt = example.record, example.record["prompt"]
        if self._prompt_type not in (None, type(prompt)):
            raise BadRow("some prompts are text and others are chat messages. Use one form for all.")
        cells, rendered = to_cells(record), self._encoder.for_record(record).render(prompt)
        row_reader.check(self._encoder, record, rendered)
        for_readers = [reader.texts(record, "") for reader in self._readers]
        columns = self._token_columns(record)
        checked = _Checked(
            place, self._seen - 1, example, cells, rendered, for_readers, self._encoder.counted(rendered)
        )
        sequences = list(map(checked.with_columns, columns)) or [checked]
        self._prompt_type = type(prompt)
        return sequences

    def _token_columns(self, record: Record) -> list[Record]:
        if self._tokenize:
            columns = self._tokenize(record)
            return columns if isinstance(columns, list) else [columns]
        for reply in REPLIES_NEEDED[self._wanted.kind]:  # which is tokenized later, and may not be refused then
            self._encoder.for_record(record).encode_column(record, reply)
        return []

    def _skip(self, place: str, problem: BadRow) -> None:
        if not self._config.skip_bad_rows:
            advice = (
                f"\nTo leave out such rows, set {data_key()}.skip_bad_rows=true."
                if self._prompt_type is not None
                else ""
            )
            raise UserError(f"{place}: {problem}{advice}") from None
        self._first_bad = (
            self._first_bad or f"bad rows, the first at {place}: {str(problem).split('. ')[0].rstrip('.')}"
        )
        self._left_out[self._first_bad] += 1

    def _index(self, chunk: Sequence[_Checked], held_out: bool) -> list[dict[str, Any]]:
        uncounted = [row.rendered for row in chunk if row.tokens is None]
        counts = map(len, self._encoder.tokenize(uncounted) if uncounted else ())
        own = [next(counts) if row.tokens is None else row.tokens for row in chunk]
        others = (reader.lengths([row.for_readers[n] for row in chunk]) for n, reader in enumerate(self._readers))
        lengths = zip(own, *others, strict=True)
        return [self._entry(row, counts, held_out) for row, counts in zip(chunk, lengths, strict=True)]

    def _entry(self, row: _Checked, lengths: Sequence[int], held_out: bool) -> dict[str, Any]:
        held_out = held_out or row.example.held_out
        prompt = self._hash(row.example.record["prompt"])
        question, wording = keys_of(row.example.question or row.example.record["prompt"], self._config.rules)
        content = b"\0".join(name.encode() + b":" + cell for name, cell in sorted(row.cells.items()))
        return {
            "group": prompt if row.example.group is None else self._hash(row.example.group),
            "prompt": prompt,
            **{"question": question, "wording": wording},
            "content": int.from_bytes(hashlib.sha256(content).digest()[:8]),
            **{"tokens": lengths[0], "fewest_tokens": min(lengths), "most_tokens": max(lengths)},
            **{"number": row.number, "held_out": held_out, "place": row.place},
        }

    def _hash(self, text: Text) -> int:
        return int(digest([self._config.seed, text.strip() if isinstance(text, str) else text])[:16], 16)


def _chunks(rows: Iterator[_Checked]) -> Iterator[list[_Checked]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += sum(map(len, row.cells.values()))
        if len(chunk) == _ROWS_AT_ONCE or size >= _BYTES_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _values(row: Row) -> Record:
    if isinstance(row.values, BadRow | LeftOut):
        raise row.values
    if isinstance(row.values, str):
        return {"prompt": row.values}
    if not isinstance(row.values, Mapping):
        raise BadRow(f'expected an object such as {{"prompt": "..."}}, not {row.values!r:.40}.')
    return dict(row.values)
