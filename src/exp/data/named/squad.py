"""`dataset=squad`: a question and some chunks of text, of which one answers it (from Rajpurkar et al., 2016)."""

import json
import random
import re
import string
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from exp.config.parts import data_key
from exp.data.files import usual_sides
from exp.data.files.locations import DataPath, download, is_local, open_local, suffix_of
from exp.data.files.text import open_bytes, open_text
from exp.data.parsing.layouts import example_of
from exp.data.rows import BadRow, Example, Layout, LeftOut, Record, Row, Source, Table, Wanted
from exp.errors import UserError, first_line
from exp.progress import made_progress

_EXAMPLES = [  # worked examples, which are model-written
    ("Who built the mill?", "Ada Holt built the mill.", "Ada Holt"),
    ("When do owls hunt?", "Owls hunt at night.", "at night"),
    ("What is the bridge made of?", "The bridge is made of oak.", "oak"),
]
_FILLERS = ["Tea grows on hills.", "The train was red.", "Salt melts ice.", "Prices fell in May.", "Bees make wax."]
MOST_EXAMPLES = len(_EXAMPLES)
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_TRIES = 200
# A distractor may come from any question, so all are held in memory. SQuAD 2.0 has 130,000, in 42 MB.
MOST_QUESTIONS, LARGEST_FILE = 2_000_000, 1_000_000_000
_AT_THE_LIMIT = "which is the limit for dataset=squad. Divide it among several files in a folder."


@dataclass(frozen=True)
class PruningPrompt:
    """How an episode is put to the model."""

    examples: int
    answer_first: bool
    lettered: bool

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return ("\n",) if self.answer_first or self.lettered else ("\nQuestion:",)

    def prompt(self, question: str, chunks: Sequence[str]) -> str:
        rule = (
            "Answer, then give the mask of the chunk with the answer."
            if self.answer_first
            else "Keep (1) the chunk with the answer, drop (0) the rest."
        )
        worked = [self._worked(number, len(chunks)) for number in range(self.examples)]
        return "\n\n".join([rule, *worked, self._asked(question, chunks)])

    def reply(self, answer: str, place: int, count: int) -> str:
        return f"{answer} " * self.answer_first + f"in {_LETTERS[place]} " * self.lettered + _mask(place, count)

    def _asked(self, question: str, chunks: Sequence[str]) -> str:
        if self.lettered:
            named = (f"Chunk {letter}: {chunk}" for letter, chunk in zip(_LETTERS, chunks, strict=False))
            return "\n".join([*named, f"Question: {question}", "Answer:"])
        if self.answer_first:
            labelled = (f"{chunk} {_mask(place, len(chunks))}" for place, chunk in enumerate(chunks))
            return "\n".join([*labelled, f"Question: {question}", "Answer:"])
        return "\n".join([f"Question: {question}", *(f"- {chunk}" for chunk in chunks), "Mask:"])

    def _worked(self, number: int, count: int) -> str:
        (question, answering, answer), place = _EXAMPLES[number], (1 - number) % count
        chunks = [answering if n == place else _FILLERS[(n + 2 * number) % len(_FILLERS)] for n in range(count)]
        return f"{self._asked(question, chunks)} {self.reply(answer, place, count)}"


def _mask(place: int, count: int) -> str:
    return str([int(n == place) for n in range(count)])


@dataclass(frozen=True)
class _SquadRow:
    text: str
    answers: list[str]
    paragraph: str
    chunk: str


def load_squad(
    path: DataPath = "rajpurkar/squad",
    chunks: Annotated[int, Field(ge=2, le=32)] = 5,
    chunk_words: PositiveInt = 50,
    examples: Annotated[int, Field(ge=0, le=MOST_EXAMPLES)] = 1,
    answer_first: bool = False,
    lettered: bool = False,
    eval_path: DataPath | None = None,
    eval_size: float | None = None,
    seed: int = 0,
) -> Source:
    """Episodes for `env=pruning`, from SQuAD (Rajpurkar et al., 2016). Questions without an answer are left out.

    The other chunks come from other paragraphs, and don't contain the answer. `eval_size` counts paragraphs, by default
    up to 100, and none of their text is seen in training.

    Args:
        path: `rajpurkar/squad`, `rajpurkar/squad_v2`, or the original JSON file.
        chunks: Chunks in an episode.
        chunk_words: Words in a chunk. Of the passages of that length which hold the answer, the one that shares most
            with the question is taken. A paragraph with no answer that short is left out, and others are then held out.
        examples: Model-written worked examples in the prompt.
        answer_first: The model must answer in words before it gives its mask, which helps a small model.
        lettered: Each chunk opens with a letter, and a demonstration names the right one before its mask. That spares
            the model from counting chunks.
        eval_path: Another file or dataset to hold out.
    """
    root = Path(path) if is_local(path) else download(path, ["*.parquet"])
    sides = usual_sides(open_local(root, ()), "validation", eval_path)
    if eval_size is not None and eval_size < 1:
        raise UserError(
            f"{data_key()}.eval_size={eval_size} is a share. For dataset=squad, give a count of paragraphs."
        )

    def episodes(table: Table, held_out: int | None) -> Table:
        rows = partial(_episodes, table, chunks, chunk_words, seed, held_out)
        return Table(table.name, rows, lambda: f"{table.identity and table.identity()} {held_out}")

    count = None if eval_size is None else int(eval_size)
    train = [episodes(table, 0 if sides[1] else count) for table in sides[0]]
    held_out = [episodes(table, 0) for table in sides[1]]

    def layout(wanted: Wanted) -> Layout:
        if wanted.kind == "pair":
            raise UserError("dataset=squad has no pairs. Choose another dataset.")
        style = PruningPrompt(examples, answer_first, lettered)
        return Layout(f"questions with {chunks} chunks", partial(_example, style, wanted), style.stop_strings)

    return Source(train, held_out, layout, most_held_out=100)


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _example(style: PruningPrompt, wanted: Wanted, row: Record) -> Example:
    paragraph, is_held_out, chunks = row.pop("paragraph"), row.pop("is_held_out"), row["chunks"]
    prompt, reply = style.prompt(row["question"], chunks), style.reply(row["answer"], row["answer_chunk"], len(chunks))
    example = example_of(
        {**row, "answer_first": style.answer_first}, prompt, [reply if wanted.chat else f" {reply}"], wanted.kind
    )
    return Example(example, paragraph, is_held_out)


def _episodes(table: Table, chunks: int, chunk_words: int, seed: int, held_out: int | None) -> Iterator[Row]:
    """Distractors are other questions' chunks, so that nothing but the question tells the right one apart.

    The `held_out` paragraphs are set aside here, so that training sees none of their text, even as a distractor.
    """
    read = list(_questions(table, chunk_words))
    questions = [question for _, question in read if isinstance(question, _SquadRow)]
    paragraphs = sorted({question.paragraph for question in questions})
    random.Random(seed).shuffle(paragraphs)
    aside = set(paragraphs[: len(paragraphs) // 5 if held_out is None else held_out])
    pools = {side: [q for q in questions if (q.paragraph in aside) == side] for side in (False, True)}
    for place, question in read:
        if isinstance(question, _SquadRow):
            side = question.paragraph in aside
            episode = _episode(question, pools[side], chunks, seed)
            yield Row(place, {**episode, "is_held_out": side} if isinstance(episode, dict) else episode)
        else:
            yield Row(place, question)


def _questions(table: Table, chunk_words: int) -> Iterator[Row]:
    for number, (place, values) in enumerate(_flat_rows(table), 1):
        if number > MOST_QUESTIONS:
            raise UserError(f"{table.name} has over {MOST_QUESTIONS:,} questions, {_AT_THE_LIMIT}")
        made_progress()
        yield Row(place, _question(values, chunk_words))


def _episode(question: _SquadRow, pool: Sequence[_SquadRow], count: int, seed: int) -> Record | LeftOut:
    chance = random.Random(f"{seed} {question.text} {question.chunk}")
    distractors: dict[str, str] = {}  # by paragraph
    for other in (chance.choice(pool) for _ in range(_TRIES)):
        gives_answer = any(answer.lower() in other.chunk.lower() for answer in question.answers)
        if other.paragraph != question.paragraph and not gives_answer:
            distractors[other.paragraph] = other.chunk
        if len(distractors) == count - 1:
            chunks, place = list(distractors.values()), chance.randrange(count)
            chunks.insert(place, question.chunk)
            found = {"question": question.text, "answer": question.answers[0], "paragraph": question.paragraph}
            return {**found, "chunks": chunks, "answer_chunk": place}
    return LeftOut("too few other paragraphs without the answer")


def _question(row: Any, chunk_words: int) -> _SquadRow | Exception:
    if isinstance(row, Exception):
        return row
    try:
        text, paragraph, answers = row["question"].strip(), row["context"], row["answers"]
        if not answers["text"] or row.get("is_impossible"):
            return LeftOut("questions with no answer")
        answer, start = answers["text"][0], answers["answer_start"][0]
        start = start if paragraph[start:].startswith(answer) else paragraph.index(answer)
    except (LookupError, TypeError, AttributeError, ValueError):
        return BadRow("expected a question, a context, and answers whose text is in that context.")
    chunk = _chunk(paragraph, range(start, start + len(answer)), text, chunk_words)
    return _SquadRow(text, answers["text"], paragraph, chunk) if chunk else LeftOut("answers longer than a chunk")


def _chunk(paragraph: str, answer: range, question: str, size: int) -> str | None:
    """Of the runs of words that hold the answer, the one that shares most with the question."""
    found = list(re.finditer(r"\S+", paragraph))
    inside = [n for n, word in enumerate(found) if word.end() > answer.start and word.start() < answer.stop]
    starts = range(max(0, inside[-1] - size + 1), min(inside[0], max(0, len(found) - size)) + 1) if inside else ()
    runs, asked = (" ".join(word[0] for word in found[start : start + size]) for start in starts), words_of(question)
    return max(runs, key=lambda run: sum(map(len, set(asked).intersection(words_of(run)))), default=None)


def _flat_rows(table: Table) -> Iterator[Row]:
    """As the hub has them: one question in a row."""
    path = Path(table.name)
    if suffix_of(path) != ".json" or (articles := _nested(path)) is None:
        yield from table.rows()
        return
    try:
        for paragraph in (paragraph for article in articles for paragraph in article["paragraphs"]):
            for asked in paragraph["qas"]:
                answers = {key: [answer[key] for answer in asked["answers"]] for key in ("text", "answer_start")}
                row = {**asked, "context": paragraph["context"], "answers": answers}
                yield Row(f"{path}, question {asked.get('id')}", row)
    except (LookupError, TypeError) as error:
        raise UserError(
            f"{path} is not laid out as SQuAD is, in data, paragraphs, qas and answers: {error!r}."
        ) from None


def _nested(path: Path) -> Any:
    try:
        with open_bytes(path) as data:
            data.seek(LARGEST_FILE)
            if data.read(1):
                raise UserError(f"{path} holds over {LARGEST_FILE:,} bytes, {_AT_THE_LIMIT}")
        with open_text(path) as file:
            whole = json.load(file)
    except (ValueError, OSError, EOFError, RecursionError, zlib.error) as error:
        if getattr(error, "msg", "") == "Extra data":  # a row on each line
            return None
        raise UserError(f"{path} can't be read as JSON: {first_line(error)}.") from None
    return whole.get("data") if isinstance(whole, dict) else None
