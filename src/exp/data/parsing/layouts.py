"""Recognise which columns hold the prompt and the replies, and make records of the rows.

The first row decides. Where separate columns and a conversation both fit, as in OpenR1-Math, the columns are read, and
`dataset.columns.messages` chooses the conversation instead.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from exp.config.parts import data_key
from exp.config.schema import ColumnRole
from exp.data.chat.transcripts import ASSISTANT, HUMAN, NEW_TURNS, RAW_PROMPT, is_transcript, split_replies, to_messages
from exp.data.parsing.cells import column_of, fields_of, messages_in, text_in, text_or_messages, value_at
from exp.data.records import Text, as_messages, as_plain, as_reply, final_reply, thought_of
from exp.data.rows import BadRow, Example, Kind, Layout, LeftOut, Record, Wanted
from exp.errors import UserError

_PROMPTS = ("prompt", "instruction", "question", "problem", "query")
_REPLIES = ("completion", "output", "response", "solution", "answer")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_TRANSCRIPTS = ("transcript", "text")
_PAIR = ("chosen", "rejected")
KNOWN_COLUMNS = frozenset([*_PROMPTS, *_REPLIES, *_CONVERSATIONS, *_TRANSCRIPTS, *_PAIR, "input", "system"])

PROMPT_COLUMNS, REPLY_COLUMNS = frozenset(_PROMPTS), frozenset([*_REPLIES, *_PAIR])

REPLIES_NEEDED: dict[Kind, tuple[str, ...]] = {"prompt": (), "demonstration": ("completion",), "pair": _PAIR}
_OTHER_SOURCES = {
    "summaries": "For OpenAI's comparisons, use dataset=summarize.",
    "data": "For SQuAD, use dataset=squad. Otherwise save the list under `data` as a file of its own.",
}

Turn = tuple[Text, Sequence[Text]]  # a prompt, and the replies to it, best first


@dataclass(frozen=True)
class _Candidate:
    name: str
    columns: tuple[str, ...]
    replies: int
    read: Callable[[Record], Turn]
    is_transcript: bool = False


def asking_column(row: Record, mapping: Mapping[ColumnRole, str]) -> str | None:
    """The one that holds the prompt."""
    present = [name for name in (*_PROMPTS, *_CONVERSATIONS) if name in row]
    return next((name for name in present if name in mapping), present[0] if present else None)


def with_usual_names(row: Record, mapping: Mapping[ColumnRole, str]) -> Record:
    """The names that we know in any case, and the user's mapping. A mapped column stays under its own name too."""
    lowered = {str(name).strip().lower(): name for name in row}
    usual = {name: lower for lower, name in lowered.items() if lower in KNOWN_COLUMNS and lower not in row}
    renamed = {usual.get(name, str(name)): value for name, value in row.items()}
    for role, name in mapping.items():
        renamed[role] = value_at(row, _path_in_row(row, name))
    return renamed


def _path_in_row(row: Record, path: str) -> str:
    """The path, with its column spelt as in this row."""
    if column_of(path, row) == path:
        return path
    lowered = {str(name).strip().lower(): name for name in row}
    column = column_of(path.strip().lower(), lowered)
    return path if column is None else lowered[column] + path.strip()[len(column) :]


def check_mapping(first: Record, mapping: Mapping[ColumnRole, str], table: str) -> None:
    columns = ", ".join(map(str, first)) or "none"
    for role, name in mapping.items():
        path = _path_in_row(first, name)
        if (column := column_of(path, first)) is None:
            raise UserError(f"{data_key()}.columns.{role}={name}, but the columns of {table} are: {columns:.300}.")
        if column != path and value_at(first, path) is None:
            fields = ", ".join(fields_of(first[column])) or "no fields"
            raise UserError(
                f"{data_key()}.columns.{role}={name}, but in the first row of {table}, {column} has {fields:.300}."
            )


def recognise(row: Record, mapping: Mapping[ColumnRole, str], wanted: Wanted, obeyed: Sequence[str] = ()) -> Layout:
    """The layout of a table whose first row this is, `with_usual_names`. `obeyed` are read beside any layout."""
    needed, columns = REPLIES_NEEDED[wanted.kind], ", ".join(row) or "none"
    fitting = [candidate for candidate in _candidates(row, bool(needed)) if candidate.replies >= len(needed)]
    if not fitting:
        settings = " ".join(f"{data_key()}.columns.{role}=NAME" for role in ("prompt", *needed))
        usual = f"Say which to read: {settings}. To join several, write a {data_key()}.prompt_template."
        advice = next((text for name, text in _OTHER_SOURCES.items() if name in row), usual)
        raise BadRow(f"no known layout gives {wanted.kind}s from the columns ({columns:.300}). {advice}")
    best = max(fitting, key=lambda candidate: len(mapping.keys() & candidate.columns))
    named: dict[str, str] = {str(role): name for role, name in mapping.items()}
    # Alpaca has `input`, and Dolly `context`. Beside other prompts, such a column is used only if the user says so.
    more = [name for name in ("input", "context") if name in row and ("instruction" in best.columns or name in named)]
    used = [*best.columns, *more[:1], *(["system"] if "system" in row else []), *obeyed]
    others = [name for name in row if name not in (*used, *mapping.values()) and named.get(name) not in used]
    description = f"{best.name} ({', '.join(dict.fromkeys(named.get(name, name) for name in used))})"
    if others:
        description += f", with {', '.join(others):.200} outside the prompt"
    unread = [one.columns[0] for one in fitting if one.columns[0] in _CONVERSATIONS and one.columns[0] in others]
    if unread and best.replies < 2 and not mapping.keys() & best.columns:
        description += f" (to read the conversation instead, set {data_key()}.columns.messages={unread[0]})"
    read, frame = partial(_example, best, more[:1], wanted), ("", "") if wanted.chat else (f"{HUMAN} ", ASSISTANT)
    return Layout(description, read, NEW_TURNS, frame) if best.is_transcript else Layout(description, read)


def example_of(row: Record, prompt: Text, replies: Sequence[Text], kind: Kind) -> Record:
    """The record of this kind. A prompt's keeps the row's own columns, since rewards may read them."""
    if not as_plain(prompt).strip():
        raise BadRow("the prompt is empty. Fill it in.")
    if kind == "prompt":
        return {
            **dict(zip(_PAIR if len(replies) == 2 else ["completion"], map(final_reply, replies), strict=False)),
            **row,
            "prompt": prompt,
        }
    if not replies:
        raise BadRow("the conversation doesn't end in a reply from the assistant. Add one.")
    if not row.get("tool_calls"):  # which `RowReader` adds to the reply
        check_replies(replies, kind)
    return {**row, "prompt": prompt, **dict(zip(REPLIES_NEEDED[kind], replies, strict=False))}


def check_replies(replies: Sequence[Text], kind: Kind) -> None:
    if kind == "demonstration" and is_empty(replies[0]):
        raise LeftOut("an empty reply")
    if kind == "pair" and replies[0] == replies[1]:
        raise LeftOut("the same reply twice")


def is_empty(reply: Text) -> bool:
    if isinstance(reply, str):
        return not reply.strip()
    message = reply[-1]
    calls = message.get("tool_calls") or message.get("function_call")
    return not (message["content"].strip() or thought_of(message) or calls)


def _example(candidate: _Candidate, inputs: Sequence[str], wanted: Wanted, row: Record) -> Example:
    prompt, replies = candidate.read(row)
    raw = as_plain(prompt) if candidate.is_transcript else None
    if raw and (not (messages := to_messages(raw)) or messages[-1]["role"] != "user"):
        raise LeftOut("an empty last turn from the human")
    if raw and wanted.chat:
        prompt, replies = messages, [final_reply(reply).strip() for reply in replies]
    for more in filter(str.strip, (text_in(row, name, "") for name in inputs)):
        if not isinstance(prompt, str) or raw:
            raise BadRow(f"{inputs[0]} can follow only a prompt that is plain text. Put it into the last message.")
        prompt = f"{prompt}\n\n{more}"
    record = example_of(row, prompt, replies, wanted.kind)
    record["prompt"] = _with_system(row, prompt, wanted.chat)
    return Example({**record, RAW_PROMPT: raw}, group=raw) if raw else Example(record)


def _candidates(row: Record, needs_replies: bool) -> Iterator[_Candidate]:
    """In order of preference."""
    is_pair = all(name in row for name in _PAIR)
    if is_pair and is_transcript(row["chosen"]):
        yield _Candidate("Human/Assistant transcripts", _PAIR, 2, partial(_transcripts, _PAIR), True)
    for name in (name for name in _PROMPTS if name in row):
        for replies in ([_PAIR] * is_pair + [(r,) for r in _REPLIES if r in row]) if needs_replies else [()]:
            raw = is_transcript(row[name])
            title = "Human/Assistant transcripts" if raw else "Alpaca" if name == "instruction" else f"{name}s"
            read = partial(_open_transcript if raw else _separate, name, replies)
            yield _Candidate(title, (name, *replies), len(replies), read, raw)
    for name in (name for name in _CONVERSATIONS if name in row):
        title = "OpenAI messages" if name == "messages" else "ShareGPT"
        if is_pair:
            yield _Candidate(title, (name, *_PAIR), 2, partial(_separate, name, _PAIR))
        for reply in (reply for reply in _REPLIES[:3] if reply in row and needs_replies and _is_open(row[name])):
            yield _Candidate(title, (name, reply), 1, partial(_separate, name, (reply,)))
        yield _Candidate(title, (name,), 1, partial(_conversation, name))
    if is_pair:
        yield _Candidate("pairs of conversations", _PAIR, 2, _two_conversations)
    for name in (name for name in _TRANSCRIPTS if is_transcript(row.get(name))):
        yield _Candidate("Human/Assistant transcripts", (name,), 1, partial(_transcripts, (name,)), True)
    if "tool_calls" in row and not row.keys() & _CONVERSATIONS:
        for name in (name for name in _PROMPTS if name in row):
            yield _Candidate("tool calls", (name,), 1, partial(_separate, name, ("completion",)))


def _separate(name: str, reply_names: Sequence[str], row: Record) -> Turn:
    prompt = text_or_messages(row, name)
    if name == "instruction" and str(row.get("history")).startswith("[["):
        raise BadRow("history holds earlier turns, which this layout would lose. Write the row as messages.")
    if len(reply_names) == 1 and row.get(reply_names[0]) is None and row.get("tool_calls"):
        return prompt, [""]  # the calls are the whole reply
    replies = [text_or_messages(row, reply_name) for reply_name in reply_names]
    if replies and not isinstance(replies[0], str) and replies[0][0]["role"] != "assistant":
        prompt = replies[0][:-1]  # each reply is written as the whole conversation
    return prompt, [_last_reply(reply, prompt) for reply in replies]


def _last_reply(reply: Text, prompt: Text) -> Text:
    if isinstance(reply, str):
        return reply
    if reply[-1]["role"] != "assistant" or reply[:-1] not in ([], prompt):
        raise BadRow("each reply must be one last message from the assistant, after the same conversation.")
    return as_reply(reply[-1])


def _conversation(name: str, row: Record) -> Turn:
    messages = messages_in(row, name)
    if messages[-1]["role"] != "assistant":
        return messages, []
    return messages[:-1], [as_reply(messages[-1])]


def _is_open(conversation: object) -> bool:
    return not _conversation("messages", {"messages": conversation})[1]


def _two_conversations(row: Record) -> Turn:
    conversations = [text_or_messages(row, name) for name in _PAIR]
    if any(isinstance(conversation, str) for conversation in conversations):
        raise BadRow(f"chosen and rejected have no prompt. Name its column: {data_key()}.columns.prompt=NAME")
    prompt = conversations[0][:-1]
    return prompt, [_last_reply(conversation, prompt) for conversation in conversations]


def _transcripts(names: Sequence[str], row: Record) -> Turn:
    return split_replies([text_in(row, name) for name in names])


def _open_transcript(name: str, reply_names: Sequence[str], row: Record) -> Turn:
    if not is_transcript(prompt := text_in(row, name)):
        raise BadRow(f"{name} is not a Human/Assistant transcript, as the first row's is. Use one form for all.")
    return prompt, [text_in(row, reply_name) for reply_name in reply_names]


def _with_system(row: Record, prompt: Text, chat: bool) -> Text:
    system = text_in(row, "system", "").strip()
    if isinstance(prompt, str) and not (chat and "system" in row):
        return f"{system}\n\n{prompt.lstrip()}" if system else prompt
    messages = as_messages(prompt)
    return as_messages(system, "system") + messages if system and messages[0]["role"] != "system" else messages
