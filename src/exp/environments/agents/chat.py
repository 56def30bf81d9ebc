"""Between an agent's messages and the policy's tokens."""

import copy
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from trl.chat_template_utils import add_response_schema, qwen3_template

from exp.config.parts import data_key
from exp.data.chat.dialect import OPENED_THOUGHT, QUESTION, THINK, split_thought
from exp.data.chat.encoding import PromptEncoder
from exp.data.records import Message, as_messages, is_prefilled
from exp.data.rows import BadRow
from exp.environments.agents.requests import ApiError, ChatRequest
from exp.environments.agents.strict import check_schemas, keeps_promise
from exp.rollout.record import Request, Rollout
from exp.rollout.settings import Sampling, Stopper

ResponseTemplate = dict[str, Any]  # transformers' description of how a model writes its replies

NO_TOOLS = (
    "The chat template doesn't list tools, or writes calls in a form that neither transformers nor TRL reads. "
    "Choose another model or template. For ChatML, add '{}.template=${{shipped:templates/tools.jinja}}'."
)
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
_TOOL = {"type": "function", "function": {"name": "calendar", "description": "Days", "parameters": _CITY}}


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]
    text: str
    prefill: str  # the start of a tool call, which `ids` end in if the agent demands one


@dataclass(frozen=True)
class ChatFormat:
    encoder: PromptEncoder
    response_template: ResponseTemplate | None  # None if nothing can read this chat template's tool calls

    @classmethod
    def of(cls, encoder: PromptEncoder) -> "ChatFormat":
        """With the tokenizer's parser, or TRL's for its chat template, or else that for Hermes' <tool_call> tags."""
        known = copy.copy(encoder.tokenizer)
        with suppress(ValueError):
            add_response_schema(known)
        offered = (getattr(tokenizer, "response_template", None) for tokenizer in (encoder.tokenizer, known))
        formats = (cls(encoder, template) for template in (*offered, _hermes(encoder)) if template)
        return next((one for one in formats if one._reads_own_calls()), cls(encoder, None))

    def encode(self, request: ChatRequest) -> Prompt:
        encoder = self._encoder_for(request)
        if request.tools and not self.response_template:
            raise ApiError(NO_TOOLS.format(data_key()), "unsupported_parameter", "tools")
        check_schemas(request.tools)
        if marker := encoder.marker_in(request.messages) or encoder.marker_in(request.tools):
            raise ApiError(f"The request holds {marker}, which the model would take for the start or end of a turn.")
        try:
            text, prefill = encoder.render(request.messages), _start_of_a_call(encoder, request)
        except BadRow as problem:
            raise ApiError(f"The messages can't be used: {problem}", param="messages") from None
        return Prompt((*encoder.tokenize([text])[0], *prefill), text, self._decode(prefill))

    def cut(self, reply: Rollout, request: ChatRequest) -> Rollout:
        """As if the sampler had stopped at the agent's own stop strings and limit."""
        if not (request.max_tokens or request.stop):
            return reply
        ids = reply.completion_ids[: -1 if reply.stop == "end_token" else None]
        limits = Sampling(request.max_tokens or len(ids) + 1, frozenset(), stop_strings=request.stop)
        stopper = Stopper(self.encoder.tokenizer, limits)
        if not any(stopper.reason(ids[:length]) for length in range(1, len(ids) + 1)):
            return reply
        return stopper.finish(Request(reply.prompt_ids, reply.group, 0), ids, reply.log_probs, reply.candidates)

    def read(self, reply: Rollout, prompt: Prompt, request: ChatRequest) -> Message:
        """A call stays text if it can't be parsed, or is not one that the request allows."""
        text = prompt.prefill + reply.text
        end = self._decode(reply.completion_ids[-1:]) if reply.stop == "end_token" else ""
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            message = self._parsed(text, end, prompt.text, request)
            if request.tools or "tool_calls" not in message:
                return message
        plain = {"role": "assistant", "content": text}
        thought, content = split_thought(plain, bool(OPENED_THOUGHT.search(prompt.text)))
        return _message(content, thought, [])

    def _parsed(self, text: str, end: str, prefix: str, request: ChatRequest) -> Message:
        if not self.response_template:
            raise ValueError
        parse: Any = self.encoder.tokenizer.parse_response
        parsed = parse(text + end, self.response_template, prefix=prefix, tools=request.tools or None)
        calls = [_checked(call["function"]) for call in parsed.get("tool_calls") or ()]
        calls = calls[: None if request.many_calls else 1]
        if not all(_is_allowed(call, request) for call in calls):
            raise ValueError
        thought = parsed.get("reasoning_content") or parsed.get("thinking") or ""
        content = (parsed.get("content") or "").removesuffix(end)
        return _message(content.strip() if calls else content, thought, calls)

    def _encoder_for(self, request: ChatRequest) -> PromptEncoder:
        """As a server would render it: the agent's system message and tools take the place of the dataset's."""
        if unread := [name for name in request.variables if name not in self.encoder.template.text]:
            raise ApiError(f"The chat template has no {unread[0]}. Leave it out.", "unsupported_parameter", unread[0])
        encoder = self.encoder.with_options({**request.variables, "tools": request.tools or None})
        encoder.template.continues_prefill = False
        if request.messages[0]["role"] == "system":
            encoder.template.system = None
        return encoder

    def _reads_own_calls(self) -> bool:
        request, call = ChatRequest(as_messages(QUESTION), [_TOOL]), _calling("calendar", {"city": "Oslo"})
        encoder = self._encoder_for(request)
        try:
            prompt, ids = self.encode(request), tuple(encoder.encode_reply(request.messages, [call]))
        except (BadRow, ApiError):
            return False
        reply = Rollout(prompt.ids, ids, (), 0, "end_token", self._decode(ids[:-1]))
        read = [one["function"] for one in self.read(reply, prompt, request).get("tool_calls", ())]
        return "calendar" in prompt.text and read == [call["tool_calls"][0]["function"]]

    def _decode(self, ids: tuple[int, ...]) -> str:
        return str(self.encoder.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))


def with_call_ids(message: Message, seed: int) -> Message:
    """They follow from the seed, since some templates write them. Mistral's wants nine letters or digits."""
    calls = [{"id": f"{(seed + n) % 16**9:09x}", **call} for n, call in enumerate(message.get("tool_calls", ()))]
    return {**message, "tool_calls": calls} if calls else message


def _hermes(encoder: PromptEncoder) -> ResponseTemplate:
    """TRL's for Qwen 3, with this template's own start and end of a turn."""
    end = encoder.dialect.end_of_turn or encoder.tokenizer.eos_token
    start = encoder.render(QUESTION).rpartition(QUESTION)[2].rpartition(end)[2].partition(THINK)[0].lstrip()
    template: ResponseTemplate = copy.deepcopy(qwen3_template) | {"start_anchor": start}
    template["fields"]["content"]["close_pattern"] = rf"{re.escape(end)}\s*"
    return template


def _start_of_a_call(encoder: PromptEncoder, request: ChatRequest) -> tuple[int, ...]:
    """The tokens that all calls of the allowed tools begin with."""
    calls = (_calling(name, arguments) for name in request.must_call for arguments in ({}, {"a": 1}, {"z": "z"}))
    messages = as_messages(QUESTION) if is_prefilled(request.messages) else request.messages  # it begins a turn
    written = [encoder.encode_reply(messages, [call]) for call in calls]
    return tuple(commonprefix(written)) if written else ()  # noqa: RUF071


def _calling(name: str, arguments: dict[str, Any]) -> Message:
    return with_call_ids(_message("", "", [{"name": name, "arguments": arguments}]), 0)


def _checked(function: dict[str, Any]) -> dict[str, Any]:
    name, arguments = function["name"], function.get("arguments") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError
    json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
    return {"name": name, "arguments": arguments}


def _is_allowed(call: dict[str, Any], request: ChatRequest) -> bool:
    return (not request.must_call or call["name"] in request.must_call) and keeps_promise(call, request.tools)


def _message(content: str, thought: str, functions: list[dict[str, Any]]) -> Message:
    more = {"reasoning_content": thought, "tool_calls": [{"type": "function", "function": one} for one in functions]}
    return {"role": "assistant", "content": content, **{name: value for name, value in more.items() if value}}
