"""Tools and calls of them, from the forms that datasets use into the one that chat templates take.

Parquet and the hub fill nulls into tools and arguments, and those are removed. So an argument that really is null needs
a JSON file, or its arguments as text.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from exp.config.parts import data_key
from exp.data.records import Message
from exp.data.rows import BadRow, written_out

_ARGUMENTS = ("arguments", "parameters", "args", "input")  # OpenAI's, Llama's, LangChain's and Anthropic's
_SCHEMAS = ("input_schema", "inputSchema")  # Anthropic's and MCP's names for `parameters`
_SCHEMA_KEY = re.compile(r"""["'](description|properties)["']\s*:""")  # which an example of a call lacks


def tools_in(value: Any, column: str) -> list[dict[str, Any]]:
    """A column of plain words, such as the names of tools, describes none."""
    given = _parsed(value, column)
    tools = [_parsed(tool, column) for tool in (given if isinstance(given, list) else [given])]
    return [_tool(tool, column) for tool in tools] if any(isinstance(tool, Mapping) for tool in tools) else []


def with_calls(message: Message) -> Message:
    """Its calls under `tool_calls`, with their arguments as objects: a template would quote a string once more."""
    if "tool_calls" not in message and "function_call" not in message:
        return message
    rest = {name: value for name, value in message.items() if name not in ("tool_calls", "function_call")}
    calls = _calls(message.get("tool_calls") or message.get("function_call") or [])
    return {**rest, "tool_calls": calls} if calls else rest


def with_text_arguments(message: Message) -> Message:
    """As OpenAI's API has them, and a few templates."""
    calls = [
        {**call, "function": {**call["function"], "arguments": _as_json(call["function"]["arguments"])}}
        for call in message.get("tool_calls") or []
    ]
    return {**message, "tool_calls": calls} if calls else message


def with_numbered_calls(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """Each call under a name of its own, by which it can be found in whatever form a template writes it."""
    names: list[str] = []

    def renamed(call: dict[str, Any]) -> dict[str, Any]:
        names.append(f"numbered_{len(names)}_call")
        return {**call, "function": {**call["function"], "name": names[-1]}}

    return [
        {**m, "tool_calls": list(map(renamed, m["tool_calls"]))} if m.get("tool_calls") else m for m in messages
    ], names


def holds_schemas(text: str, tools: list[Any]) -> bool:
    names = set(re.findall(r"""["']name["']\s*:\s*["']([^"']+)""", text))
    functions = map(_function, tools)
    return bool(_SCHEMA_KEY.search(text)) and all(_is_named(one) and one["name"] in names for one in functions)


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _parsed(value: Any, name: str) -> Any:
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    if (parsed := written_out(value)) is None:
        raise BadRow(f"{name} is {value!r:.60}, which is not valid JSON. Correct it.")
    return parsed


def _tool(tool: Any, column: str) -> dict[str, Any]:
    if not _is_named(function := _function(tool)):
        raise BadRow(
            f"{column} holds {tool!r:.60}, which is no function's JSON schema. Give each tool a name, or set "
            f"{data_key()}.ignore_columns=[{column}]."
        )
    function = {"parameters" if key in _SCHEMAS else key: value for key, value in function.items()}
    return {**(tool if "function" in tool else {"type": "function"}), "function": function}


def _calls(value: Any) -> list[dict[str, Any]]:
    given = _parsed(value, "tool_calls")
    return [call for part in given for call in _calls(part)] if isinstance(given, list) else [_call(given)]


def _call(call: Any) -> dict[str, Any]:
    if not _is_named(function := _function(call)):
        raise BadRow(f'a tool call is {call!r:.60}. Write it as {{"name": ..., "arguments": {{...}}}}.')
    name = function["name"]
    unknown = [key for key, value in function.items() if value and key not in ("name", "id", "type", "index")]
    if unknown and not function.keys() & _ARGUMENTS:
        raise BadRow(f"a call of {name} has {unknown[0]}, and no arguments. Put its arguments under `arguments`.")
    arguments = _parsed(next(filter(None, map(function.get, _ARGUMENTS)), {}), f"the arguments of {name}")
    if not isinstance(arguments, Mapping):
        raise BadRow(f"the arguments of {name} are {arguments!r:.60}. Write them as a JSON object.")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _function(tool_or_call: Any) -> Any:
    return tool_or_call.get("function", tool_or_call) if isinstance(tool_or_call, Mapping) else None


def _is_named(function: Any) -> bool:
    return isinstance(function, Mapping) and isinstance(function.get("name"), str) and bool(function["name"])
