"""`algo=pairs algo.method=episodes`: run the agent against a teacher, and keep its best episodes for SFT."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from exp.data.chat.tool_calls import with_text_arguments
from exp.data.records import Message
from exp.environments.agents.chat import with_call_ids
from exp.environments.agents.requests import ApiError, ChatRequest, as_template_message
from exp.rewards.endpoint import ChatReply, Endpoint, chat_replies
from exp.rollout.record import Exchange
from exp.runs.files import Row


class TeacherBehindUrl:
    """Answers an agent's calls in the policy's place. The agent never sees the server's address or key."""

    def __init__(self, endpoint: Endpoint, settings: dict[str, Any], threads: int, keeps_thoughts: bool) -> None:
        self._endpoint, self._settings, self._keeps_thoughts = endpoint, settings, keeps_thoughts
        self._pool = ThreadPoolExecutor(threads)

    async def __call__(self, request: ChatRequest) -> tuple[Message, bool]:
        reply = await asyncio.wrap_future(self._pool.submit(self._ask, request))
        if reply.refusal or (reply.is_withheld and not reply.was_cut):
            raise ApiError(reply.refusal or "The teacher withheld its reply.")
        thought = reply.thought if self._keeps_thoughts else ""
        message = {"role": "assistant", "content": reply.text, "reasoning": thought, "tool_calls": reply.tool_calls}
        return with_call_ids(as_template_message(message), len(request.messages) * 2**10), reply.was_cut

    def _ask(self, request: ChatRequest) -> ChatReply:
        limit = self._settings["max_completion_tokens"]
        only = {"type": "function", "function": {"name": request.must_call[0]}} if len(request.must_call) == 1 else None
        body = {
            "messages": list(map(with_text_arguments, request.messages)),
            "tools": request.tools,
            "tool_choice": request.must_call and (only or "required"),
            "stop": request.stop,
            "max_completion_tokens": min(limit, request.max_tokens or limit),
            "reasoning_effort": request.variables.get("reasoning_effort"),
            "chat_template_kwargs": {k: v for k, v in request.variables.items() if k != "reasoning_effort"},
        }
        body = {name: value for name, value in body.items() if value}
        body |= {"parallel_tool_calls": False} if request.tools and not request.many_calls else {}
        return dict(chat_replies(self._endpoint, self._settings, [body]))[0]


def conversations_of(calls: Sequence[Exchange]) -> list[Row]:
    """Rows for SFT that teach each reply once, after what its call read. Calls that build on each other share one."""
    return list(_conversations(list(reversed(calls))))[::-1]


def _conversations(latest_first: list[Exchange]) -> Iterator[Row]:
    while latest_first:
        last = latest_first[0]
        whole = [*last.messages, last.reply]
        held = [
            one for one in latest_first if one == replace(last, **_turn_of(whole, len(one.messages)), stop=one.stop)
        ]
        latest_first = [one for one in latest_first if one not in held]
        taught = {len(one.messages) for one in held}
        messages = [{**m, "weight": int(n in taught)} if m["role"] == "assistant" else m for n, m in enumerate(whole)]
        # As text, since tools' arguments and schemas have no one shape for a table's column.
        options = {"tools": json.dumps(last.tools) if last.tools else None, "chat_template_kwargs": last.variables}
        yield {"messages": list(map(with_text_arguments, messages)), **{k: v for k, v in options.items() if v}}


def _turn_of(conversation: list[Message], place: int) -> dict[str, Any]:
    return {"messages": conversation[:place], "reply": conversation[place] if place < len(conversation) else None}
