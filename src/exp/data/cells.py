"""What one cell of a row may hold: text, or a conversation as OpenAI or ShareGPT write it."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from exp.data.records import Message, Text
from exp.data.rows import BadRow, Record, Written

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "observation": "tool"},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
}
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.DOTALL)  # as a CSV cell holds a list
_FORM = 'a list of {"role": ..., "content": ...} messages'


def cell(row: Record, name: str) -> Any:
    if row.get(name) is None:
        raise BadRow(f"the row has no {name}. Fill it in.")
    return row[name]


def text_in(row: Record, name: str, default: str | None = None) -> str:
    return default if default is not None and row.get(name) is None else as_text(cell(row, name), name)


def as_text(value: Any, name: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise BadRow(f"{name} is {value!r:.60}. It must be text.")
    return value.text if isinstance(value, Written) else str(value)


def text_or_messages(row: Record, name: str) -> Text:
    value = cell(row, name)
    is_list = isinstance(value, list) or (isinstance(value, str) and _WRITTEN_OUT.match(value))
    return messages_in(row, name) if is_list else as_text(value, name)


def messages_in(row: Record, name: str) -> list[Message]:
    value = cell(row, name)
    turns = _read_list(value) if isinstance(value, str) else value
    if not (isinstance(turns, list) and turns and all(isinstance(turn, Mapping) for turn in turns)):
        raise BadRow(f"{name} is {value!r:.60}. It must be {_FORM}.")
    return [_message(turn, name) for turn in turns]


def _read_list(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):  # pandas writes Python's form
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _message(turn: Mapping[str, Any], name: str) -> Message:
    fields = {key: value for key, value in turn.items() if value is not None}  # Arrow fills in keys that others have
    speaker = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    if (role := _ROLES.get(str(speaker).lower())) is None:
        raise BadRow(f"a message in {name} has the role {speaker!r:.30}. Use system, user, assistant or tool.")
    if content is None and "tool_calls" not in fields:
        raise BadRow(f"a message in {name} has no content. It must be {_FORM}.")
    return {"role": role, "content": "" if content is None else _content(content, name), **fields}


def _content(content: Any, name: str) -> str:
    if not isinstance(content, list):
        return as_text(content, f"a message in {name}")
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise BadRow(f"a message in {name} has a part that is not text. Only text can be trained on.")
    return "".join(part["text"] for part in content)
