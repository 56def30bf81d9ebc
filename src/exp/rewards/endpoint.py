"""Post JSON to the user's server, and ask it for chat completions. OpenAI's client decides what to retry, and when."""

import json
import logging
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import httpx2
import urllib3
from pydantic import AfterValidator

from exp.config.credentials import note_secrets
from exp.config.redaction import redact_error
from exp.errors import UserCodeError, UserError, first_line
from exp.progress import made_progress, seconds_since_stop_request
from exp.user_code.calls import ABANDONED

if TYPE_CHECKING:
    from openai import RetryEvent

T = TypeVar("T")

_PATIENCE = 300  # seconds without any answer, since rate limits run by the minute
_PATIENCE_WHEN_STOPPING = 10  # seconds, in which the step may yet be finished and saved
_RETRIES_OF_AN_ADDRESS = 3  # at which nothing has ever answered
_NEVER_BY_PROXY = ("http://localhost", "http://127.0.0.1", "http://[::1]")
_FAULT_OF_THE_REQUEST = (400, 403, 413, 422)  # a gateway's moderation answers 403
_ADVICE = {
    **dict.fromkeys((401, 403), "Check the key that {0}.key_variable names."),
    **dict.fromkeys((301, 302, 307, 308, 404, 405), "Check {0}.url."),
    429: "Check the account's limits, lower {0}.threads, or raise {0}.retries.",
}


class Refused(UserCodeError):
    """The server works, but won't take this request."""


def without_secrets(url: str) -> str:
    parts = urllib3.util.parse_url(url)
    if parts.scheme not in ("http", "https", "ws", "wss") or not parts.host:
        raise ValueError("should be an address such as http://localhost:8000")
    if parts.auth or re.search(r"(key|token|secret|password|auth|sig|signature)=", parts.query or "", re.IGNORECASE):
        raise ValueError("holds a secret, which would be saved with the run; put that in an environment variable")
    return url


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("should be the name of an environment variable, such as JUDGE_KEY, and not the key itself")
    return name


Url = Annotated[str, AfterValidator(without_secrets)]
VariableName = Annotated[str, AfterValidator(_variable_name)]


class Endpoint:
    """With no number of `retries`, it keeps trying until the server has answered nothing for five minutes."""

    def __init__(
        self, url: str, key_variable: str | None, timeout: float, retries: int | None, setting: str, threads: int = 8
    ) -> None:
        import openai  # which takes most of a second

        self.url, self._key = url, os.environ.get(key_variable or "", "").strip()
        if key_variable and not self._key:
            raise UserError(f"{setting}.key_variable names {key_variable}, which is not set. Export it.")
        note_secrets({"key_variable": key_variable})
        self._retries, self.setting, self._threads = retries, setting, threads
        self._slots = threading.Semaphore(threads)  # for all calls, which may overlap
        self._answered_at = self._retry_at = -math.inf
        http = httpx2.Client(mounts=dict.fromkeys(_NEVER_BY_PROXY), limits=httpx2.Limits(max_connections=None))
        self._client = openai.OpenAI(api_key="unused", base_url=url, timeout=timeout, http_client=http)
        # The client would tell any server about this machine, and what the OPENAI_ variables hold.
        self._headers: dict[str, Any] = {name.lower(): openai.omit for name in self._client.default_headers}
        self._headers |= {"content-type": "application/json", "user-agent": "exp"}
        self._headers["authorization"] = f"Bearer {self._key}" if self._key else openai.omit

    def post_each(self, bodies: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Several at once. Each answer, or `Refused`, comes as it arrives, with the place of its body."""
        pool = ThreadPoolExecutor(self._threads, thread_name_prefix="endpoint")
        arrived, abandoned = SimpleQueue[Future](), threading.Event()
        try:
            places = {
                pool.submit(self._post_in_turn, body, abandoned.is_set): place for place, body in enumerate(bodies)
            }
            for future in places:
                future.add_done_callback(arrived.put)
            for _ in places:
                future = self._next_of(arrived)
                yield places[future], error if isinstance(error := future.exception(), Refused) else future.result()
        finally:
            abandoned.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _next_of(self, arrived: SimpleQueue[T]) -> T:
        while not ABANDONED.get(Future()).done():
            if time.monotonic() < self._retry_at:  # a pause between tries is no hang
                made_progress()
            if self._answered_at < self._retry_at and seconds_since_stop_request() > _PATIENCE_WHEN_STOPPING:
                raise KeyboardInterrupt
            with suppress(Empty):
                return arrived.get(timeout=0.1)
        raise CancelledError

    def _post_in_turn(self, body: Any, is_abandoned: Callable[[], bool]) -> Any:
        with self._slots:
            return None if is_abandoned() else self.post(body, is_abandoned)

    def post(self, body: Any, is_abandoned: Callable[[], bool] = lambda: False) -> Any:
        failed_at = math.inf

        def before_retry(event: "RetryEvent") -> None:
            nonlocal failed_at
            failed_at = min(failed_at, time.monotonic())
            if is_abandoned() or self._is_hopeless(event, failed_at):
                raise CancelledError  # the one exception that the client lets through
            self._retry_at = max(self._retry_at, time.monotonic() + event.planned_delay)
            cause, delay = event.status_code or event.reason, event.planned_delay
            logging.getLogger(__name__).warning("%s failed (%s). Trying again in %.1f s.", self.url, cause, delay)

        retries = sys.maxsize if self._retries is None else self._retries
        try:
            return self.send(body, retries, before_retry)
        except CancelledError:
            if is_abandoned():
                raise
        return self.send(body)  # for the server's own words

    def _is_hopeless(self, event: "RetryEvent", failed_at: float) -> bool:
        if self._retries is not None:
            return False
        if event.reason == "connection" and self._answered_at < 0:
            return event.attempt >= _RETRIES_OF_AN_ADDRESS
        return time.monotonic() - max(failed_at, self._answered_at) > _PATIENCE

    def send(self, body: Any, retries: int = 0, before_retry: Callable[["RetryEvent"], None] | None = None) -> Any:
        import openai

        client, content = self._client.with_options(max_retries=retries, on_retry=before_retry), json.dumps(body)
        try:
            options: Any = {"headers": self._headers}
            response = client.post(self.url, cast_to=httpx2.Response, content=content.encode(), options=options)
        except openai.APIStatusError as error:
            status, text = error.status_code, error.response.text
            kind = Refused if status in _FAULT_OF_THE_REQUEST else UserCodeError
            raise kind(self.said(f"answered {status}: {text}", _ADVICE.get(status, ""))) from None
        except openai.APITimeoutError:
            advice = "Raise {0}.timeout, or lower {0}.threads."
            raise UserCodeError(self.said(f"gave no answer in {client.timeout:g} seconds.", advice)) from None
        except (openai.APIConnectionError, ValueError) as error:
            advice = "Check {0}.url, and any proxy in HTTPS_PROXY or HTTP_PROXY."
            raise UserCodeError(self.said(f"gave no answer: {first_line(error.__cause__ or error)}", advice)) from None
        made_progress()
        self._answered_at = time.monotonic()
        try:
            return response.json()
        except ValueError:
            problem = f"answered with something other than JSON: {response.text}"
            raise UserCodeError(self.said(problem, _ADVICE[404])) from None

    def said(self, problem: str, advice: str = "") -> str:
        """A server may quote the key back. This one's is known even if it is too short to be looked for elsewhere."""
        problem = redact_error(problem)
        problem = problem.replace(self._key, "***") if self._key else problem
        return f"{self.url} {problem:.300}\n{advice.format(self.setting)}".rstrip()


@dataclass(frozen=True)
class ChatReply:
    text: str = ""
    was_cut: bool = False
    thought: str = ""  # where the server keeps it apart from the text
    tool_calls: list[Any] = field(default_factory=list)
    is_withheld: bool = False
    refusal: str = ""  # what the server said of a request that it wouldn't take


def chat_address(url: str) -> str:
    return f"{url.rstrip('/')}/chat/completions"


def chat_replies(
    endpoint: Endpoint, settings: dict[str, Any], requests: Sequence[dict[str, Any]]
) -> Iterator[tuple[int, ChatReply]]:
    """`settings` go with every request. Each reply comes as it arrives, with the place of its request."""
    any_refused = False
    for place, answer in endpoint.post_each([settings | request for request in requests]):
        reply = _chat_reply(endpoint, answer)
        any_refused |= bool(reply.refusal)
        yield place, reply
    if any_refused and (refusal := _refusal_of_a_greeting(endpoint, settings)):
        advice = f"Check the account's credit, and what {endpoint.setting}.served_model accepts."
        raise UserCodeError(f"{refusal}\nIt refuses a plain greeting too. {advice}")


def _refusal_of_a_greeting(endpoint: Endpoint, settings: dict[str, Any]) -> str:
    """Exhausted credit has the same status as a text that is too long or filtered. This tells them apart."""
    try:
        answer = endpoint.send({**settings, "messages": [{"role": "user", "content": "Hello"}]})
    except UserCodeError as error:
        return str(error) if isinstance(error, Refused) else ""
    return _chat_reply(endpoint, answer).refusal


def _chat_reply(endpoint: Endpoint, answer: Any) -> ChatReply:
    if isinstance(answer, Refused):
        return ChatReply(refusal=str(answer))
    try:
        choice = answer["choices"][0]
        message, stop = choice.get("message") or {}, choice.get("finish_reason")
        calls, thought = message.get("tool_calls"), message.get("reasoning_content") or message.get("reasoning")
        if stop == "content_filter" or (message.get("content") is None and not (calls or thought)):
            return ChatReply(str(message.get("refusal") or ""), stop == "length", is_withheld=True)
        content = message.get("content") or ""
        text = content if isinstance(content, str) else "".join(p["text"] for p in content if p["type"] == "text")
    except (LookupError, TypeError, AttributeError):  # a gateway passes an error on with the status 200
        return ChatReply(refusal=endpoint.said(f"answered without choices[0].message: {json.dumps(answer)}"))
    return ChatReply(text, stop == "length", str(thought or ""), calls or [])
