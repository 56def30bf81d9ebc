"""One episode in an environment that has `reset` and `step`."""

import asyncio
import inspect
import math
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from exp.config.redaction import redact_error
from exp.data.chat.encoding import PromptEncoder
from exp.data.chat.tool_calls import with_text_arguments
from exp.data.records import Message, Text, as_messages, as_plain
from exp.data.rows import BadRow, Record
from exp.environments.agents.chat import ChatFormat, Prompt, with_call_ids
from exp.environments.agents.requests import ApiError, ChatRequest, as_template_message
from exp.environments.protocol import EpisodeFailed, Step
from exp.environments.scheduler import Scheduler
from exp.environments.tools import Tools
from exp.errors import UserCodeError, UserError
from exp.progress import made_progress
from exp.rollout.record import Episode, Request, Rollout
from exp.rollout.settings import derive_seed
from exp.user_code.calls import Timeout, call, copied, run_to_end
from exp.user_code.shared_loop import call_async
from exp.user_code.timeouts import TimedOut

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Draw:
    """One completion that is wanted."""

    record: Record
    group: int
    seed: int


@dataclass(frozen=True)
class Arena:
    """What the episodes of one collection share."""

    scheduler: Scheduler
    new_environment: Callable[[], Any]
    max_turns: int
    room: int | None  # the most tokens after which a turn still fits in the model's context
    timeout: Timeout  # for one call of the environment
    pool: Executor | None  # for plain functions, if the user has allowed threads
    async_slots: asyncio.Semaphore
    chat: ChatFormat | None  # if the environment declares tools


@contextmanager
def environment_errors(method: str) -> Iterator[None]:
    try:
        yield
    except (EpisodeFailed, UserError, UserCodeError):
        raise
    except Exception as error:
        raise UserCodeError(f"env: {method} raised {type(error).__name__}: {error}") from error
    finally:
        made_progress()


def call_environment(method: str, work: Callable[[], Any], timeout: Timeout) -> Any:
    with environment_errors(method):
        return call(f"env: {method}", work, timeout)


def close_environment(environment: Any, timeout: Timeout) -> None:
    if inspect.iscoroutinefunction(close := getattr(environment, "close", None)):
        with environment_errors("close"):
            run_to_end(call_async("env: close", close, timeout))
    elif close:
        call_environment("close", close, timeout)


class LiveEpisode:
    """Tokens are only ever appended, so the model is trained on exactly what it read and wrote."""

    def __init__(self, arena: Arena, number: int, draw: Draw, encoder: PromptEncoder) -> None:
        self.record = draw.record
        self._arena, self._number, self._draw, self._encoder = arena, number, draw, encoder
        self._environment: Any = None
        self._failure = ""
        self._prompt: tuple[int, ...] = ()
        self._ids: list[int] = []
        self._own: list[bool] = []
        self._log_probs: list[float] = []
        self._candidates: list[tuple[int, ...]] = []
        self._replies: list[Rollout] = []
        self._messages: list[Message] = []
        self._rewards: list[float] = []
        self._metrics: dict[str, float | None] = {}
        self._cut_short = self._timed_out = False
        self._turn_seed = draw.seed

    async def play(self) -> None:
        await self._call("__init__", self._make)
        await self._reset()
        while self._goes_on_after(await self._take_turn()):
            self._turn_seed = derive_seed(self._draw.seed, len(self._replies))
        if close := getattr(self._environment, "close", None):
            await self._call("close", self._close_async if inspect.iscoroutinefunction(close) else self._close)

    def abandon(self) -> None:
        """Close the environment now, if an error or Ctrl-C has left it open."""
        with self._noting_failure():
            close_environment(self._environment, self._arena.timeout)

    def rollout(self) -> Rollout:
        reward = None if self._failure or not self._rewards else sum(self._rewards)
        counts = {"turns": len(self._replies), "unfinished": self._cut_short} if self._arena.max_turns > 1 else {}
        late = {"timed_out": self._timed_out} if self._arena.timeout.seconds else {}
        outcome = {"failed": bool(self._failure), **late}
        own = {f"own/{name}" if name in counts | outcome else name: value for name, value in self._metrics.items()}
        metrics = {**({} if self._failure else counts | own), **outcome}
        return replace(
            self._replies[-1],
            prompt_ids=self._prompt,
            completion_ids=tuple(self._ids),
            own_tokens=tuple(self._own),
            log_probs=tuple(self._log_probs),
            candidates=self._replies[-1].candidates and tuple(self._candidates),
            episode=Episode(reward, self._messages, metrics, self._failure),
        )

    def _make(self) -> None:
        self._environment = self._arena.new_environment()

    def _close(self) -> Any:
        environment, self._environment = self._environment, None
        return environment.close()

    async def _close_async(self) -> None:
        await self._close()

    async def _reset(self) -> None:
        prompt = None if self._failure else await self._call("reset", self._environment.reset, copied(self.record))
        if prompt is not None and not (_is_text(prompt) and as_plain(prompt).strip()):
            raise UserError(f"env: reset returned {prompt!r:.80}. It must return text, messages or None.")
        if prompt and self._is_only_text(prompt, "the prompt"):
            self.record = {**self.record, "prompt": prompt}
        try:
            self._prompt = tuple(self._encoder.encode(self.record["prompt"]))
        except BadRow as problem:
            raise UserError(f"env: the prompt that reset returned can't be used: {problem}") from None
        if not self._fits(0):
            raise UserError(
                f"env: reset returned a prompt of {len(self._prompt)} tokens, but the model's context leaves "
                f"{self._arena.room} beside the completion. Shorten it, or ask for shorter completions."
            )

    async def _take_turn(self) -> Step:
        continues = len(self._replies) + 1 < self._arena.max_turns
        request = Request((*self._prompt, *self._ids), self._draw.group, self._turn_seed, continues=continues)
        self._replies.append(reply := await self._arena.scheduler.reply(self._number, request))
        self._append(reply.completion_ids, reply)
        self._messages += as_messages(reply.text, "assistant")
        answer = None if self._failure else await self._step(reply)
        return Step(None, None, True) if self._failure else _checked(answer)

    async def _step(self, reply: Rollout) -> Any:
        text = reply.text
        if self._arena.chat:
            asked = ChatRequest([], self._encoder.template.options["tools"])
            message = self._arena.chat.read(reply, Prompt((), self._encoder.render(self.record["prompt"]), ""), asked)
            calls = with_text_arguments(with_call_ids(message, self._turn_seed)).get("tool_calls", [])
            return await self._call("step", partial(self._environment.step, tool_calls=calls), text)
        if not (isinstance(self._environment, Tools) and self._environment.overlaps):
            return await self._call("step", self._environment.step, text)
        with self._noting_failure():
            return await self._environment.step_at_once(text, partial(self._call_plain, "step"), self._await_tools)
        return None

    def _goes_on_after(self, step: Step) -> bool:
        self._rewards += [] if step.reward is None else [float(step.reward)]
        self._metrics |= step.metrics
        if step.done or step.observation is None or not self._is_only_text(step.observation, "an observation"):
            return False
        ids = self._encoder.encode_observation(step.observation, self._replies[-1].stop == "end_token")
        self._cut_short = len(self._replies) == self._arena.max_turns or not self._fits(len(ids))
        if not self._cut_short:
            self._append(ids)
            self._messages += as_messages(step.observation)
        return not self._cut_short

    def _is_only_text(self, text: Text, name: str) -> bool:
        """If not, the episode fails: the text may come from anywhere, so it is no reason to stop the run."""
        if _SURROGATE.search(as_plain(text)):
            self._failure = f"{name} has half of a surrogate pair"
        elif not self._encoder.is_raw and (marker := self._encoder.marker_in(text)):
            self._failure = f"{name} holds {marker}, which the model would take for the start or end of a turn"
        return not self._failure

    def _append(self, ids: Sequence[int], reply: Rollout | None = None) -> None:
        """Tokens that are not a reply's are the environment's."""
        self._ids += ids
        self._log_probs += (reply and reply.log_probs) or [math.nan] * len(ids)
        self._candidates += (reply and reply.candidates) or [(token,) for token in ids]
        self._own += [reply is not None] * len(ids)

    def _fits(self, more: int) -> bool:
        return self._arena.room is None or len(self._prompt) + len(self._ids) + more <= self._arena.room

    async def _call(self, method: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """None if that fails the episode."""

        async def awaited() -> Any:
            return _own_copy(await function(*arguments))

        with self._noting_failure():
            if not inspect.iscoroutinefunction(function):
                return await self._call_plain(method, partial(function, *arguments))
            async with self._arena.async_slots:
                with environment_errors(method):
                    return await call_async(f"env: {method}", awaited, self._arena.timeout)
        return None

    async def _call_plain(self, method: str, work: Callable[[], Any]) -> Any:
        def outcome() -> Any:
            try:
                return _own_copy(call_environment(method, work, arena.timeout))
            except (EpisodeFailed, TimedOut) as failure:  # any other error stops the round at once
                return failure

        arena = self._arena
        if arena.pool and method != "__init__":
            result = await asyncio.wrap_future(arena.pool.submit(outcome))
        else:
            key = "make" if method == "__init__" else method, self._turn_seed
            result = await arena.scheduler.in_place(self._number, outcome, key)
        if isinstance(result, EpisodeFailed | TimedOut):
            raise result
        return result

    async def _await_tools(self, work: Callable[[], Awaitable[Any]]) -> Any:
        limit = self._arena.timeout
        with suppress(TimeoutError):
            async with self._arena.async_slots, asyncio.timeout(limit.seconds):
                return await work()
        raise TimedOut.at("its async tools", "env: step", limit.setting, limit.seconds or 0)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (EpisodeFailed, TimedOut) as failure:
            self._failure = self._failure or redact_error(str(failure)) or "EpisodeFailed"
            self._timed_out |= isinstance(failure, TimedOut)


def _own_copy(answer: Any) -> Any:
    """An environment may use the same list or dict again, in another turn or episode."""
    if isinstance(answer, tuple):
        return tuple(dict(part) if isinstance(part, dict) else _own_copy(part) for part in answer)
    if not isinstance(answer, list):
        return answer
    messages = list(map(_from_openai, answer))
    return copied(messages) if _is_text(messages) else answer


def _from_openai(message: Any) -> Any:
    """There, content may come in parts, and a message that calls tools may have none, and has its arguments as text."""
    if not (isinstance(message, dict) and "role" in message):
        return message
    if not (message.get("tool_calls") or (message["role"] == "tool" and isinstance(message.get("content"), list))):
        return message
    try:
        return {**message, **as_template_message(message)}
    except ApiError as problem:
        raise UserError(f"env: {problem}") from None


def _is_text(value: Any) -> bool:
    is_message = isinstance(value, list) and all(isinstance(m, dict) and {"role", "content"} <= m.keys() for m in value)
    return isinstance(value, str) or (is_message and bool(value))


def _checked(answer: Any) -> Step:
    step = Step(*answer) if isinstance(answer, tuple) and len(answer) in (3, 4) else None
    if (
        step is None
        or not isinstance(step.done, bool | np.bool_)
        or not (step.done or _is_text(step.observation))
        or not (step.reward is None or (isinstance(step.reward, Real) and math.isfinite(step.reward)))
        or not isinstance(step.metrics, dict)
    ):
        raise UserError(
            f"env: step returned {answer!r:.80}. It must return (observation, reward, done): text unless done, "
            "a finite number or None, and a bool."
        )
    return step
