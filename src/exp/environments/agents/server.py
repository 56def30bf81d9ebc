"""OpenAI's chat completions over HTTP, on loopback, for the episodes that are open."""

import asyncio
import json
import os
import resource
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any
from urllib.request import getproxies

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from exp.data.chat.tool_calls import with_text_arguments
from exp.environments.agents.requests import MODEL, ApiError, ChatRequest, Completion, IsGone, read_request

LARGEST_REQUEST = 16 * 2**20  # bytes
_HOST = "127.0.0.1"
_OPEN_FILES = 2**16


Answer = Callable[[ChatRequest, IsGone], Awaitable[Completion]]
OnRefusal = Callable[[ApiError], None]


class ChatServer:
    def __init__(self) -> None:
        self._episodes: dict[str, tuple[Answer, OnRefusal]] = {}  # by key
        self._address = ""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        _keep_from_proxies()
        _allow_many_connections()
        # With the protocol named, asyncio turns off Nagle's algorithm, which would hold each answer for 40 ms.
        with socket.socket(proto=socket.IPPROTO_TCP) as listener:
            listener.bind((_HOST, 0))
            listener.listen(socket.SOMAXCONN)
            self._address = f"http://{_HOST}:{listener.getsockname()[1]}"
            quiet: Any = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
            config = uvicorn.Config(self._app(), timeout_keep_alive=3600, timeout_graceful_shutdown=1, **quiet)
            server = uvicorn.Server(config)
            serving = asyncio.create_task(server.serve([listener]))
            try:
                while not (server.started or serving.done()):  # told to exit before that, it would not shut down
                    await asyncio.sleep(0.001)
                yield
            finally:
                server.should_exit = True
                await serving

    @contextmanager
    def episode(self, answer: Answer, on_refusal: OnRefusal) -> Iterator[str]:
        """The key of its calls, until it exits."""
        self._episodes[key := f"exp-{secrets.token_hex(16)}"] = answer, on_refusal
        try:
            yield key
        finally:
            del self._episodes[key]

    def base_url(self, key: str = "") -> str:
        """With a key in it, for a client that can't be given one."""
        return "/".join(filter(None, [self._address, key, "v1"]))

    def _app(self) -> Starlette:
        served = (("chat/completions", self._complete, "POST"), ("models", self._models, "GET"))
        routes = [
            Route(f"{start}/v1/{path}", handler, methods=[method])
            for start in ("", "/{key}")
            for path, handler, method in served
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect), _error_response)
        return Starlette(routes=routes, exception_handlers=handlers)

    def _episode_of(self, request: Request) -> tuple[Answer, OnRefusal]:
        key = request.path_params.get("key") or request.headers.get("authorization", "").removeprefix("Bearer ")
        if key not in self._episodes:
            text = "This is not the key of an open episode. Give the client the key that came with its base URL."
            raise ApiError(text, "invalid_api_key", status=401)
        return self._episodes[key]

    async def _models(self, request: Request) -> Response:
        self._episode_of(request)
        return JSONResponse(
            {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "exp"}]}
        )

    async def _complete(self, request: Request) -> Response:
        answer, on_refusal = self._episode_of(request)
        try:
            asked = read_request(await _body_of(request))
            whole = _whole(await answer(asked, request.is_disconnected))
        except ApiError as refusal:
            on_refusal(refusal)
            raise
        if not asked.streams:
            return Response(json.dumps(whole), media_type="application/json")
        events = [*map(json.dumps, _chunks(whole, asked.streams_usage)), "[DONE]"]
        return Response("".join(f"data: {event}\n\n" for event in events), media_type="text/event-stream")


async def _body_of(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > LARGEST_REQUEST:
            raise ApiError(f"A request may have {LARGEST_REQUEST >> 20} MiB.", "request_too_large", status=413)
    return bytes(body)


async def _error_response(request: Request, error: Exception) -> Response:
    if not isinstance(error, ApiError):
        text = "exp serves only POST /v1/chat/completions and GET /v1/models. Switch the agent to chat completions."
        error = ApiError(text, "unknown_url", status=getattr(error, "status_code", 400))
    return Response(json.dumps(error.body), error.status, {"x-should-retry": "false"}, "application/json")


def _whole(completion: Completion) -> dict[str, Any]:
    message, read, written = (
        with_text_arguments(completion.message),
        completion.prompt_tokens,
        completion.completion_tokens,
    )
    reason = "length" if completion.was_cut else "tool_calls" if "tool_calls" in message else "stop"
    if "tool_calls" in message:
        message = {**message, "content": message["content"] or None}
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "finish_reason": reason, "logprobs": None}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def _chunks(whole: dict[str, Any], with_usage: bool) -> Iterator[dict[str, Any]]:
    (choice,), head = whole["choices"], {**whole, "object": "chat.completion.chunk", "usage": None}
    message = choice["message"]
    deltas = [
        {"role": "assistant"},
        *({name: message[name]} for name in ("reasoning_content", "content") if message.get(name) is not None),
        *({"tool_calls": [{"index": n, **call}]} for n, call in enumerate(message.get("tool_calls", ()))),
    ]
    for delta in [*deltas, {}]:
        reason = None if delta else choice["finish_reason"]
        yield {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}
    if with_usage:
        yield {**head, "choices": [], "usage": whole["usage"]}


def _allow_many_connections() -> None:
    """A call from a function holds two sockets, and the usual limit is 1,024 open files, or 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _keep_from_proxies() -> None:
    """Clients obey HTTP_PROXY even for loopback, and would send it the episodes."""
    proxies = getproxies()
    exempt = proxies.get("no", "")
    if proxies.keys() & {"http", "all"} and exempt != "*" and _HOST not in exempt.split(","):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{exempt},{_HOST}".lstrip(",")
