"""Recognise which columns hold the prompt and the replies, and make records of the rows."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from exp.config.schema import ColumnRole
from exp.data.cells import messages_in, text_in, text_or_messages
from exp.data.records import Message, Text, as_messages, as_plain
from exp.data.rows import BadRow, Example, Kind, Layout, LeftOut, Record, Wanted
from exp.data.transcripts import NEW_TURNS, is_transcript, split_replies, to_messages
from exp.errors import UserError

_PROMPTS = ("prompt", "instruction", "question", "problem", "query")
_REPLIES = ("completion", "output", "response", "answer", "solution")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_TRANSCRIPTS = ("transcript", "text")
_PAIR = ("chosen", "rejected")
KNOWN_COLUMNS = frozenset([*_PROMPTS, *_REPLIES, *_CONVERSATIONS, *_TRANSCRIPTS, *_PAIR, "input", "system"])

_REPLIES_NEEDED: dict[Kind, tuple[str, ...]] = {"prompt": (), "demonstration": ("completion",), "pair": _PAIR}

Turn = tuple[Text, list[str]]  # a prompt, and the replies to it, best first


@dataclass(frozen=True)
class _Candidate:
    name: str
    columns: tuple[str, ...]
    replies: int
    read: Callable[[Record], Turn]
    is_transcript: bool = False


def with_usual_names(row: Record, mapping: Mapping[ColumnRole, str]) -> Record:
    """The names that we know in any case, and the user's mapping. A mapped column stays under its own name too."""
    lowered = {str(name).strip().lower(): name for name in row}
    usual = {name: lower for lower, name in lowered.items() if lower in KNOWN_COLUMNS and lower not in row}
    renamed = {usual.get(name, str(name)): value for name, value in row.items()}
    for role, name in mapping.items():
        renamed[role] = row.get(name if name in row else lowered.get(name.strip().lower(), name))
    return renamed


def recognise(first: Record, mapping: Mapping[ColumnRole, str], wanted: Wanted, table: str) -> Layout:
    """The layout of a table whose first row this is."""
    columns = ", ".join(map(str, first)) or "none"
    for role, name in mapping.items():
        if name.strip().lower() not in (str(column).strip().lower() for column in first):
            raise UserError(f"dataset.columns.{role}={name}, but the columns of {table} are: {columns:.300}.")
    needed, row = _REPLIES_NEEDED[wanted.kind], with_usual_names(first, mapping)
    fitting = [candidate for candidate in _candidates(row, bool(needed)) if candidate.replies >= len(needed)]
    if not fitting:
        settings = " ".join(f"dataset.columns.{role}=NAME" for role in ("prompt", *needed))
        raise UserError(
            f"{table}: no known layout gives {wanted.kind}s from its columns ({columns:.300}). "
            f"Say which to read: {settings}"
        )
    best = max(fitting, key=lambda candidate: len(mapping.keys() & candidate.columns))
    named: dict[str, str] = {str(role): name for role, name in mapping.items()}
    others = [name for name in row if name not in (*best.columns, *mapping.values())]
    description = f"{best.name} ({', '.join(named.get(name, name) for name in best.columns)})"
    description += f", with {', '.join(others):.200}" * bool(others)
    return Layout(description, partial(_example, best, wanted), NEW_TURNS if best.is_transcript else ())


def example_of(row: Record, prompt: Text, replies: Sequence[str], kind: Kind) -> Record:
    """The record of this kind. A prompt's keeps the row's own columns, since rewards may read them."""
    if not as_plain(prompt).strip():
        raise BadRow("the prompt is empty. Fill it in.")
    if kind == "prompt":
        return {
            **dict(zip(_PAIR if len(replies) == 2 else ["completion"], replies, strict=False)),
            **row,
            "prompt": prompt,
        }
    if not replies:
        raise BadRow("the conversation doesn't end in a reply from the assistant. Add one.")
    if kind == "demonstration" and not replies[0].strip():
        raise LeftOut("an empty reply")
    if kind == "pair" and replies[0] == replies[1]:
        raise LeftOut("the same reply twice")
    return {**row, "prompt": prompt, **dict(zip(_REPLIES_NEEDED[kind], replies, strict=False))}


def _example(candidate: _Candidate, wanted: Wanted, row: Record) -> Example:
    prompt, replies = candidate.read(row)
    if not candidate.is_transcript:
        return Example(example_of(row, prompt, replies, wanted.kind))
    raw = as_plain(prompt)
    if wanted.chat:
        prompt, replies = to_messages(raw), [reply.strip() for reply in replies]
    return Example({**example_of(row, prompt, replies, wanted.kind), "transcript": raw}, group=raw)


def _candidates(row: Record, needs_replies: bool) -> Iterator[_Candidate]:
    """In order of preference."""
    is_pair = all(name in row for name in _PAIR)
    if is_pair and is_transcript(row["chosen"]):
        yield _Candidate("Human/Assistant transcripts", _PAIR, 2, partial(_transcripts, _PAIR), True)
    for name in (name for name in _PROMPTS if name in row):
        context = ["input"] * (name == "instruction" and "input" in row) + ["system"] * ("system" in row)
        for replies in ([_PAIR] * is_pair + [(r,) for r in _REPLIES if r in row]) if needs_replies else [()]:
            raw = is_transcript(row[name])
            title = "Human/Assistant transcripts" if raw else "Alpaca" if name == "instruction" else f"{name}s"
            read = partial(_open_transcript if raw else _separate, name, replies)
            yield _Candidate(title, (name, *context, *replies), len(replies), read, raw)
    for name in (name for name in _CONVERSATIONS if name in row):
        title = "OpenAI messages" if name == "messages" else "ShareGPT"
        if is_pair:
            yield _Candidate(title, (name, *_PAIR), 2, partial(_separate, name, _PAIR))
        yield _Candidate(title, (name,), 1, partial(_conversation, name))
    if is_pair:
        yield _Candidate("pairs of conversations", _PAIR, 2, _two_conversations)
    for name in (name for name in _TRANSCRIPTS if is_transcript(row.get(name))):
        yield _Candidate("Human/Assistant transcripts", (name,), 1, partial(_transcripts, (name,)), True)


def _separate(name: str, reply_names: Sequence[str], row: Record) -> Turn:
    prompt = text_or_messages(row, name)
    if name == "instruction" and isinstance(prompt, str) and (more := text_in(row, "input", "")).strip():
        prompt = f"{prompt}\n\n{more}"
    if row.get("history"):
        raise BadRow("history holds earlier turns, which this layout would lose. Write the row as messages.")
    replies = [text_or_messages(row, reply_name) for reply_name in reply_names]
    if replies and not isinstance(replies[0], str) and replies[0][0]["role"] != "assistant":
        prompt = replies[0][:-1]  # each reply is written as the whole conversation
    return _with_system(row, prompt), [_last_reply(reply, prompt) for reply in replies]


def _last_reply(reply: Text, prompt: Text) -> str:
    if isinstance(reply, str):
        return reply
    if reply[-1]["role"] != "assistant" or reply[:-1] not in ([], prompt):
        raise BadRow("each reply must be one last message from the assistant, after the same conversation.")
    return str(reply[-1]["content"])


def _conversation(name: str, row: Record) -> Turn:
    messages = messages_in(row, name)
    if messages[-1]["role"] != "assistant":
        return _with_system(row, messages), []
    return _with_system(row, messages[:-1]), [messages[-1]["content"]]


def _two_conversations(row: Record) -> Turn:
    conversations = [text_or_messages(row, name) for name in _PAIR]
    if any(isinstance(conversation, str) for conversation in conversations):
        raise BadRow("chosen and rejected have no prompt. Name its column: dataset.columns.prompt=NAME")
    prompt = conversations[0][:-1]
    return prompt, [_last_reply(conversation, prompt) for conversation in conversations]


def _transcripts(names: Sequence[str], row: Record) -> Turn:
    return split_replies([text_in(row, name) for name in names])


def _open_transcript(name: str, reply_names: Sequence[str], row: Record) -> Turn:
    if not is_transcript(prompt := text_in(row, name)):
        raise BadRow(f"{name} is not a Human/Assistant transcript, as the first row's is. Use one form for all.")
    return prompt, [text_in(row, reply_name) for reply_name in reply_names]


def _with_system(row: Record, prompt: Text) -> Text:
    if "system" not in row or not as_plain(prompt).strip():
        return prompt
    system: list[Message] = as_messages(text, "system") if (text := text_in(row, "system", "")).strip() else []
    return list(itertools.chain(system, as_messages(prompt)))
