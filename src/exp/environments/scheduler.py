"""Play episodes side by side, and give the sampler those that are ready.

Episodes are coroutines on a loop in the background. The model and the user's plain functions stay on the calling
thread, which does what the episodes ask of it in rounds, in their order.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from exp.rollout.record import Request, Rollout, SampleFunction
from exp.runs.compute import clock
from exp.user_code.timeouts import in_background

Play = Callable[[], Awaitable[None]]
Guard = Callable[[list[Any]], AbstractContextManager[Any]]  # around a round of plain calls, given their keys

_LONGEST_HOLD = 10  # times the patience


@dataclass(frozen=True)
class _Job:
    episode: int
    work: Request | Callable[[], Any]
    key: Any  # orders an episode's requests, or goes to the guard
    result: Future[Any] = field(default_factory=Future)


class Scheduler:
    """A round begins once every open episode waits for it, so that rounds don't depend on timing.

    With `patience`, it also begins when nothing more has been asked for in so many seconds, or when a steady trickle
    has held it up for several times as long.
    """

    def __init__(self, sample: SampleFunction, guard: Guard, patience: float | None) -> None:
        self._sample, self._guard, self._patience = sample, guard, patience
        self._changed = threading.Condition()
        self._jobs: list[_Job] = []
        self._deadline: float | None = None  # for the next round, once it has a job and could begin
        self._ended: deque[int] = deque()
        self._players = 0  # coroutines that each play one episode after another
        self._main: Future[asyncio.Task[Any] | None] = Future()

    async def reply(self, episode: int, request: Request) -> Rollout:
        reply: Rollout = await self._ask(_Job(episode, request, request.seed))
        return reply

    async def in_place(self, episode: int, work: Callable[[], Any], key: Any) -> Any:
        """Have the calling thread do this, with nothing else of the kind at the same time."""
        return await self._ask(_Job(episode, work, key))

    def run(
        self,
        plays: Sequence[tuple[int, Play]],
        at_once: int,
        on_end: Callable[[int], None],
        beside: AbstractAsyncContextManager[Any] | None = None,
    ) -> None:
        """Play the numbered episodes, inside `beside`. An error or Ctrl-C cancels them all."""
        self._players, self._main = min(at_once, len(plays)), Future()
        _, done = in_background(lambda: asyncio.run(self._play_all(iter(plays), beside or nullcontext())))
        done.add_done_callback(lambda _: self._notify())
        try:
            self._serve(done, on_end)
        except BaseException:
            if main := self._main.result():
                with suppress(RuntimeError):  # its loop has closed
                    main.get_loop().call_soon_threadsafe(main.cancel)
            wait([done])
            raise
        done.result()

    async def _play_all(self, plays: Iterable[tuple[int, Play]], beside: AbstractAsyncContextManager[Any]) -> None:
        self._main.set_result(asyncio.current_task())
        async with beside:
            try:
                async with asyncio.TaskGroup() as players:
                    for _ in range(self._players):
                        players.create_task(self._play_in_turn(plays))
            except BaseExceptionGroup as errors:
                raise errors.exceptions[0] from errors.exceptions[0].__cause__

    async def _play_in_turn(self, plays: Iterable[tuple[int, Play]]) -> None:
        for episode, play in plays:
            await play()
            self._ended.append(episode)
            self._notify()
        with self._changed:
            self._players -= 1
            self._changed.notify()

    async def _ask(self, job: _Job) -> Any:
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()
        return await asyncio.wrap_future(job.result)

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify()

    def _serve(self, done: Future[None], on_end: Callable[[int], None]) -> None:
        def report() -> None:
            while self._ended:
                on_end(self._ended.popleft())

        while not done.done():
            with clock.during("tools"):
                jobs = self._next_round(done)
                if jobs and callable(jobs[0].work):
                    self._call_each(jobs)
            if jobs and not callable(jobs[0].work):
                self._sample_for(jobs, report)
            report()
        report()

    def _next_round(self, done: Future[None]) -> list[_Job]:
        """Plain calls if there are any, and else requests. None if there is an ending to report first."""
        with self._changed:
            while not self._is_due():
                if done.done() or self._ended:
                    return []
                if (seconds := self._seconds_to_wait()) == 0 or not self._changed.wait(seconds):
                    break
            self._deadline = None
            plain = [job for job in self._jobs if callable(job.work)]
            jobs, self._jobs = plain or self._jobs, [job for job in self._jobs if plain and not callable(job.work)]
        return sorted(jobs, key=lambda job: (job.episode, job.key))

    def _seconds_to_wait(self) -> float | None:
        if self._patience is None or not self._jobs:
            return None
        self._deadline = self._deadline or time.monotonic() + _LONGEST_HOLD * self._patience
        return max(0, min(self._patience, self._deadline - time.monotonic()))

    def _is_due(self) -> bool:
        return bool(self._jobs) and len({job.episode for job in self._jobs}) >= self._players

    def _call_each(self, jobs: list[_Job]) -> None:
        with self._guard([job.key for job in jobs]):
            for job in jobs:
                if callable(job.work) and job.result.set_running_or_notify_cancel():
                    job.result.set_result(job.work())

    def _sample_for(self, jobs: list[_Job], report: Callable[[], None]) -> None:
        jobs = [job for job in jobs if job.result.set_running_or_notify_cancel()]
        requests = [job.work for job in jobs if isinstance(job.work, Request)]

        def hand_over(place: int, reply: Rollout) -> None:
            if not jobs[place].result.done():
                jobs[place].result.set_result(reply)
            report()

        if requests:
            replies = self._sample(requests) if self._patience is None else self._sample(requests, hand_over)
            for place, reply in enumerate(replies):
                hand_over(place, reply)
