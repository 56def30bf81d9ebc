"""One run of the agent. Each of its calls is a sequence of its own, and all share the episode's reward."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import chain
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from exp.config.redaction import redact_error
from exp.data.chat.encoding import PromptEncoder
from exp.data.records import Message, as_messages
from exp.environments.agents.chat import ChatFormat, ResponseTemplate, with_call_ids
from exp.environments.agents.children import Children
from exp.environments.agents.program import Agent
from exp.environments.agents.requests import MODEL, ApiError, ChatRequest, Completion, IsGone
from exp.environments.episode import Draw
from exp.environments.protocol import EpisodeFailed
from exp.environments.scheduler import Scheduler
from exp.errors import UserCodeError, UserError
from exp.progress import made_progress
from exp.rollout.record import Call, Episode, Exchange, Request, Rollout
from exp.rollout.settings import derive_seed

if TYPE_CHECKING:
    from exp.environments.agents.server import ChatServer

Teacher = Callable[[ChatRequest], Awaitable[tuple[Message, bool]]]  # a server's reply, and whether it was cut

_USUAL_TIMEOUT = 300  # seconds
_TICKS = 20  # in a timeout
_LIMITS = ("max_turns", "context_length_exceeded")


@dataclass(frozen=True)
class AgentSetup:
    agent: Agent
    max_calls: int
    timeout: float | None  # seconds that the agent may take with no call under way
    may_pay: bool  # whether reward=env is there to take a number
    note: Callable[[str], None]  # which says each text once
    teacher: Teacher | None = None  # answers in the policy's place
    _parsers: dict[str, ResponseTemplate | None] = field(default_factory=dict)  # by chat template, as a mix has several

    def format_for(self, encoder: PromptEncoder) -> ChatFormat:
        if encoder.template.text not in self._parsers:
            self._parsers[encoder.template.text] = ChatFormat.of(encoder).response_template
        return ChatFormat(encoder, self._parsers[encoder.template.text])


@dataclass(frozen=True)
class _Answered:
    order: tuple[int, int]  # calls that were under way together go by their seeds, and not by which arrived first
    exchange: Exchange
    reply: Rollout


class AgentEpisode:
    def __init__(
        self,
        setup: AgentSetup,
        server: "ChatServer",
        scheduler: Scheduler,
        number: int,
        draw: Draw,
        encoder: PromptEncoder,
        room: int | None,
    ) -> None:
        self.record = draw.record
        self._setup, self._server, self._scheduler = setup, server, scheduler
        self._number, self._draw, self._room = number, draw, room
        self._chat = setup.format_for(encoder)
        self._seconds = setup.timeout or _USUAL_TIMEOUT
        self._deadline: asyncio.Timeout | None = None  # while the agent runs
        self._clock: asyncio.TimerHandle | None = None  # while it has no call under way
        self._key, self._children = "", Children()
        self._calls = 0  # that the model was asked, whether or not the agent waited for the reply
        self._under_way: set[asyncio.Task[Any]] = set()
        self._asked: Counter[int] = Counter()  # by prompt
        self._answered: list[_Answered] = []
        self._refusals: list[ApiError] = []
        self._fault: Exception | None = None  # not the agent's, so it stops the run
        self._answer: str | None = None
        self._reward: float | None = None
        self._failure, self._timed_out, self._has_returned = "", False, False

    async def play(self) -> None:
        try:
            with self._server.episode(self._serve, self._note_refusal) as self._key:
                returned = await self._run_agent()
        finally:
            for call in self._under_way:
                call.cancel()
            if not (self._has_returned and self._answered):  # after a good end, later episodes may be sharing them
                self._children.kill()
            made_progress()
        if self._fault:
            raise self._fault
        if not (self._failure or self._answered):
            self._failure = "the agent never called the model" + "".join(f": {e}" for e in self._refusals[-1:])
        if not self._failure:
            self._take(returned)

    def rollout(self) -> Rollout:
        answered = sorted(self._answered, key=lambda one: one.order)
        replies, exchanges = [one.reply for one in answered], [one.exchange for one in answered]
        text = self._answer if self._answer is not None else "" if self._failure else exchanges[-1].reply["content"]
        counts = {"turns": len(replies), "unfinished": self._met_a_limit, "refused": len(self._refusals)}
        metrics: dict[str, Any] = {**counts, "failed": bool(self._failure), "timed_out": self._timed_out}
        ids = tuple(chain.from_iterable(reply.completion_ids for reply in replies))
        log_probs = (reply.log_probs or [math.nan] * len(reply.completion_ids) for reply in replies)
        return Rollout(
            replies[0].prompt_ids if replies else tuple(self._chat.encoder.encode(self.record["prompt"])),
            ids,
            (True,) * len(ids),
            self._draw.group,
            replies[-1].stop if replies else "end_token",
            text,
            episode=Episode(self._reward, as_messages(text, "assistant"), metrics, self._failure, exchanges),
            log_probs=tuple(chain.from_iterable(log_probs)),
            candidates=tuple(chain.from_iterable(reply.candidates or () for reply in replies)) or None,
            calls=tuple(Call(reply.prompt_ids, len(reply.completion_ids)) for reply in replies),
        )

    @property
    def _met_a_limit(self) -> bool:
        return any(refusal.body["error"]["code"] in _LIMITS for refusal in self._refusals)

    async def _run_agent(self) -> Any:
        try:
            return await self._run_on_the_clock()
        except Exception as error:
            if self._timed_out:
                self._failure = f"the agent went {self._seconds:g} seconds without a call. timeout.env sets that limit"
            elif self._met_a_limit and self._answered:  # the policy's doing, so it is judged, on an empty answer
                return ""
            else:
                logging.getLogger(__name__).info("The agent failed.", exc_info=error)
                is_worded = isinstance(error, EpisodeFailed | UserCodeError) and str(error)
                self._failure = redact_error(is_worded or f"the agent raised {type(error).__name__}: {error}")
        return None

    async def _run_on_the_clock(self) -> Any:
        agent = self._setup.agent
        base_url = self._server.base_url("" if agent.takes_key else self._key)
        try:
            async with asyncio.timeout(None) as self._deadline:
                self._set_clock(_TICKS)
                returned = await agent.run(self.record, base_url, self._key, MODEL, self._children)
        finally:
            self._deadline = None
            self._set_clock(None)
        if self._timed_out:  # it was waiting for a child, and went on when that was killed
            raise TimeoutError
        self._has_returned = True
        return returned

    def _set_clock(self, ticks: int | None) -> None:
        if self._clock:
            self._clock.cancel()
        self._clock = (
            asyncio.get_running_loop().call_later(self._seconds / _TICKS, self._tick, ticks) if ticks else None
        )

    def _tick(self, left: int) -> None:
        """Time in which another episode holds this one up is not its own."""
        assert self._deadline
        if not self._setup.agent.is_held_up(self._key):
            left -= 1
        if left:
            self._set_clock(left)
            return
        self._timed_out = True
        self._deadline.reschedule(0)
        if not self._setup.agent.command:  # nothing else interrupts a function's wait for them
            self._children.kill()

    def _take(self, returned: Any) -> None:
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        is_number = isinstance(returned, Real | np.bool_)
        answer, reward = returned if is_pair else (None, returned) if is_number else (returned or "", None)
        is_finite = isinstance(reward, Real | np.bool_) and math.isfinite(reward)
        if not (isinstance(answer, str | None) and (reward is None or is_finite)):
            raise UserError(
                f"env.function returned {returned!r:.80}. It must return text, a finite number, or (text, number)."
            )
        if reward is not None and not self._setup.may_pay:
            raise UserError(
                f"env.function returned the number {reward}, which only reward=env takes. Add that to the rewards, "
                "or return the answer as text."
            )
        self._answer = answer and answer.encode(errors="replace").decode()
        self._reward = None if reward is None else float(reward)

    async def _serve(self, request: ChatRequest, is_gone: IsGone) -> Completion:
        try:
            return await self._complete(request, is_gone)
        except ApiError:
            raise
        except Exception as error:
            self._fault = self._fault or error
            raise ApiError("The run is stopping.", "server_error", status=500) from error

    def _note_refusal(self, refusal: ApiError) -> None:
        self._refusals.append(refusal)
        if (error := refusal.body["error"])["code"] == "unsupported_parameter":  # an agent may well hide the error
            self._setup.note(f"the agent's calls with {error['param']!r:.40} are refused, and counted in env/refused")

    async def _complete(self, request: ChatRequest, is_gone: IsGone) -> Completion:
        if request.is_overruled:
            self._setup.note("the agent asks for sampling settings of its own, and the run's are used instead")
        if self._calls >= self._setup.max_calls:
            raise ApiError(f"The episode has made its env.max_turns={self._setup.max_calls} calls.", "max_turns")
        earlier = len(self._answered)
        message, reply, seed = await self._off_the_clock(self._teach if self._setup.teacher else self._sample, request)
        if reply.stop == "length" and len(reply.completion_ids) == request.max_tokens:
            self._setup.note("some replies are cut at the agent's own max_tokens, which no setting of the run raises")
        if await is_gone():  # a reply that the agent never got had no part in its result
            self._setup.note("the agent left some calls before their replies came. If its client timed out, raise that")
        elif self._deadline:
            exchange = Exchange(request.messages, request.tools, request.variables, message, reply.stop)
            self._answered.append(_Answered((earlier, seed), exchange, reply))
        return Completion(message, reply.stop == "length", len(reply.prompt_ids), len(reply.completion_ids))

    async def _off_the_clock(self, answer: Callable[[ChatRequest], Any], request: ChatRequest) -> Any:
        """The wait for the sampler is not the agent's time. A refused call gains it none."""
        if not self._deadline or self._timed_out:
            raise ApiError("The episode has ended.", "invalid_api_key", status=401)
        self._under_way.add(call := asyncio.ensure_future(answer(request)))
        self._calls += 1
        self._set_clock(None)
        try:
            await asyncio.wait([call])
        finally:
            self._under_way.discard(call)
            made_progress()
            if self._deadline and not self._under_way:
                self._set_clock(_TICKS)
        if call.cancelled():
            raise ApiError("The episode has ended.", "invalid_api_key", status=401)
        return call.result()

    def _sample(self, request: ChatRequest) -> Awaitable[tuple[Message, Rollout, int]]:
        chat = self._chat
        prompt = chat.encode(request)
        if self._room is not None and len(prompt.ids) > self._room:
            raise ApiError(
                f"This model's maximum context length is {self._room} tokens beside the reply. However, your "
                f"messages resulted in {len(prompt.ids)} tokens.",
                "context_length_exceeded",
                "messages",
            )
        seed = self._seed_for(derive_seed(*prompt.ids))

        async def sampled() -> tuple[Message, Rollout, int]:
            asked = Request(prompt.ids, self._draw.group, seed, True, request.max_tokens, request.stop)
            reply = chat.cut(await self._scheduler.reply(self._number, asked), request)
            return with_call_ids(chat.read(reply, prompt, request), seed), reply, seed

        return sampled()

    async def _teach(self, request: ChatRequest) -> tuple[Message, Rollout, int]:
        """The tokens are only for the rewards that count them."""
        assert self._setup.teacher
        message, was_cut = await self._setup.teacher(request)
        tokenize = self._chat.encoder.tokenize
        prompt, ids = map(tuple, tokenize([str(request.messages), message["content"]]))
        reply = Rollout(prompt, ids, (True,) * len(ids), self._draw.group, "length" if was_cut else "end_token", "")
        return message, reply, self._seed_for(derive_seed(*prompt))

    def _seed_for(self, prompt: int) -> int:
        """It follows from what is asked, and how often, so the order in which calls arrive changes no reply."""
        self._asked[prompt] += 1
        return derive_seed(self._draw.seed, prompt, self._asked[prompt])
