"""The prompt record: a row whose `prompt` is plain text or chat messages, beside any other columns."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
from datasets import Dataset

from exp.errors import UserError, first_line

Message = dict[str, Any]
Text = str | list[Message]


def as_messages(text: Text, role: str = "user") -> list[Message]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def as_plain(text: Text) -> str:
    return text if isinstance(text, str) else "\n\n".join(message.get("content") or "" for message in text)


def reply_to(prompt: Text, reply: str) -> Text:
    """The reply in its prompt's form, which is how TRL hands it to a reward."""
    return reply if isinstance(prompt, str) else as_messages(reply, "assistant")


def prompt_records(rows: Iterable[tuple[str, Any]]) -> Dataset:
    """Build a dataset from (place, row) pairs, where `place` tells the user how to find a bad row."""
    records: list[dict[str, Any]] = []
    for place, row in rows:
        record = _record(row, place)
        if records and type(record["prompt"]) is not type(records[0]["prompt"]):
            raise UserError(f"{place}: some prompts are text and others are chat messages. Use one form for all.")
        records.append(record)
    if not records:
        raise UserError("dataset has no rows. Give it some prompts.")
    names = dict.fromkeys(name for record in records for name in record)
    return Dataset(pa.table({name: _column(name, [record.get(name) for record in records]) for name in names}))


def _record(row: Any, place: str) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise UserError(f'{place}: expected an object such as {{"prompt": "..."}}, not {type(row).__name__}.')
    if "prompt" in row:
        prompt = row["prompt"]
    elif "instruction" in row:
        prompt = row["instruction"]
        if isinstance(prompt, str) and row.get("input") not in (None, ""):
            prompt = f"{prompt}\n\n{row['input']}"
    else:
        raise UserError(f"{place} has no prompt or instruction column, only {list(row)}. Rename one to prompt.")
    if not (_is_conversation(prompt) or (isinstance(prompt, str) and prompt.strip())):
        raise UserError(
            f"{place}: the prompt is {prompt!r:.60}. It must be text that isn't empty, "
            'or a list of {"role": ..., "content": ...} messages.'
        )
    return {**row, "prompt": prompt}


def _is_conversation(prompt: Any) -> bool:
    return (
        isinstance(prompt, list)
        and len(prompt) > 0
        and all(isinstance(m, dict) and all(isinstance(m.get(key), str) for key in ("role", "content")) for m in prompt)
    )


def _column(name: str, values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise UserError(f"dataset column {name!r} can't be stored ({first_line(error)}). Give it one type.") from None
