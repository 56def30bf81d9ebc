"""A request for a chat completion: what is honoured, what the run overrules, and what is refused."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from exp.data.chat.tool_calls import with_calls
from exp.data.parsing.side_columns import NOT_VARIABLES
from exp.data.records import Message, thought_of
from exp.data.rows import BadRow

IsGone = Callable[[], Awaitable[bool]]  # whether the agent has stopped waiting for this answer

MODEL = "policy"
_OVERRULED = frozenset(
    "temperature top_p top_k min_p seed repetition_penalty frequency_penalty presence_penalty".split()
)
# These concern OpenAI's own bookkeeping, and change no reply.
_IDLE = frozenset(
    "model user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention".split()
)
_DEFAULTS = {"n": 1, "logprobs": False, "logit_bias": {}, "response_format": {"type": "text"}, "modalities": ["text"]}


class ApiError(Exception):
    """Goes back to the agent, in OpenAI's form."""

    def __init__(self, message: str, code: str = "invalid_value", param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class _Function(_Open):
    name: str


class _Tool(_Open):
    type: Literal["function"]
    function: _Function


class _Message(_Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    stop: str | list[Annotated[str, Field(min_length=1)]] = []
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stream: bool = False
    stream_options: dict[str, bool | None] = {}
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]  # as chat templates take them
    tools: list[dict[str, Any]] = field(default_factory=list)
    must_call: tuple[str, ...] = ()  # one of these
    many_calls: bool = True
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    streams: bool = False
    streams_usage: bool = False
    is_overruled: bool = False  # whether it has sampling settings of its own


@dataclass(frozen=True)
class Completion:
    message: Message  # as chat templates take it
    was_cut: bool
    prompt_tokens: int
    completion_tokens: int


def read_request(content: bytes) -> ChatRequest:
    given = _json_object(content)
    asked = {
        name: value
        for name, value in given.items()
        if value is not None and name not in _IDLE | _OVERRULED and value != _DEFAULTS.get(name)
    }
    body = _validated(asked)
    variables = body.chat_template_kwargs | body.model_dump(include={"reasoning_effort"}, exclude_none=True)
    if taken := variables.keys() & {*NOT_VARIABLES, "tools"}:
        raise ApiError(f"chat_template_kwargs can't hold {min(taken)}.", param="chat_template_kwargs")
    return ChatRequest(
        messages=list(map(as_template_message, asked["messages"])),
        tools=[] if body.tool_choice == "none" else asked.get("tools", []),
        must_call=_must_call(body),
        many_calls=body.parallel_tool_calls,
        stop=tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        variables=variables,
        streams=body.stream,
        streams_usage=bool(body.stream_options.get("include_usage")),
        is_overruled=any(given.get(name) is not None for name in _OVERRULED),
    )


def as_template_message(message: Message) -> Message:
    """From OpenAI's form. A reply that the agent sends back comes out equal to the reply that it got."""
    role = "system" if message["role"] == "developer" else message["role"]
    others = {name: message[name] for name in ("name", "tool_call_id", "tool_calls") if message.get(name)}
    thought = {"reasoning_content": thought_of(message)} if thought_of(message) else {}
    try:
        return with_calls({"role": role, "content": _text(message.get("content") or ""), **thought, **others})
    except BadRow as problem:
        raise ApiError(f"In the messages, {problem}", param="messages") from None


def _json_object(content: bytes) -> dict[str, Any]:
    try:
        given = json.loads(content)
        json.dumps(given, ensure_ascii=False).encode()  # which half of a surrogate pair fails
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise ApiError("The body must be a JSON object, in valid Unicode.", "invalid_json")
    return given


def _validated(asked: dict[str, Any]) -> _Body:
    try:
        return _Body.model_validate(asked)
    except ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            text = f"exp can't honour {name}={fault['input']!r:.60}. Leave it out."
            raise ApiError(text, "unsupported_parameter", name) from None
        raise ApiError(f"{name}: {fault['msg']}.", param=name) from None


def _must_call(body: _Body) -> tuple[str, ...]:
    if body.tool_choice in ("auto", "none"):
        return ()
    names = [tool.function.name for tool in body.tools]
    chosen = [name for name in names if isinstance(body.tool_choice, str) or name == body.tool_choice.function.name]
    if not chosen:
        raise ApiError("tool_choice asks for a tool that is not among the tools.", param="tool_choice")
    return tuple(chosen)


def _text(content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    if others := [part.get("type") for part in content if not isinstance(part.get("text"), str)]:
        raise ApiError(f"The policy reads only text, and no {others[0]}.", "unsupported_value", "messages")
    return "\n".join(part["text"] for part in content)
