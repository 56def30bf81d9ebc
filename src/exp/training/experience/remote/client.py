"""A trainer's side of the samplers."""

import itertools
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from weakref import WeakSet

from pydantic import TypeAdapter
from torch import nn

from exp.progress import made_progress
from exp.rollout.link import ORDERS, Link
from exp.rollout.record import OnFinish, Request, Rollout, SampleFunction
from exp.rollout.settings import Sampling
from exp.runs.stop import Stop
from exp.training.experience.remote.protocol import Answer, NewWeights, Session, Setup
from exp.training.experience.remote.weights import buckets_of, send_weights
from exp.user_code.timeouts import in_background

_ANSWER = TypeAdapter(Answer)


@dataclass(frozen=True)
class Snapshot:
    """Stands for weights that the samplers have. They keep them for as long as rank 0 keeps this."""

    version: int


class Samplers:
    """Every trainer has one, and makes the same calls."""

    def __init__(self, link: Link, stop: Stop) -> None:
        self._link, self._stop = link, stop
        self._versions = itertools.count()
        self._snapshots: WeakSet[Snapshot] = WeakSet()
        # Apart, since a thread may begin training's sessions while another begins evaluation's.
        self._channels = {True: itertools.count(ORDERS + 1, 2), False: itertools.count(ORDERS + 2, 2)}

    def start(self, setup: Setup) -> str | None:
        """Rank 0 waits until they are ready, and hears why they can't take the fast path, if they can't."""
        if self._link.rank:
            return None
        self._link.order(setup)
        return next(filter(None, [self._link.receive(sampler, ORDERS) for sampler in self._link.samplers]), None)

    def take_weights(self, model: nn.Module) -> Snapshot:
        snapshot, buckets = Snapshot(next(self._versions)), buckets_of(model)
        self._link.order(NewWeights(snapshot.version, buckets, [used.version for used in self._snapshots]))
        send_weights(self._link, model, buckets)
        self._snapshots.add(snapshot)
        return snapshot

    def session(
        self, snapshot: Snapshot, sampling: Sampling, is_training: bool, with_candidates: bool
    ) -> AbstractContextManager[SampleFunction]:
        """Any thread may enter it. The samplers serve one at a time, in the order in which rank 0 enters them."""
        channel = next(self._channels[is_training])
        return self._entered(Session(channel, snapshot.version, sampling, with_candidates), snapshot)

    @contextmanager
    def _entered(self, session: Session, _kept: Snapshot) -> Iterator[SampleFunction]:
        self._link.order(session)
        yield partial(self._sample, session.channel, {})
        for sampler in self._link.samplers:
            self._link.send(sampler, session.channel, None)

    def _sample(
        self, channel: int, places: dict[int, int], requests: Sequence[Request], on_finish: OnFinish | None = None
    ) -> list[Rollout]:
        """Groups are dealt in turn. One stays with its sampler, which has its prompt and its earlier turns."""
        link = self._link
        for request in requests:
            places.setdefault(request.group, link.samplers[(link.rank + len(places)) % len(link.samplers)])
        dealt = {s: [n for n, request in enumerate(requests) if places[request.group] == s] for s in link.samplers}
        for sampler, indices in dealt.items():
            link.send(sampler, channel, [requests[n] for n in indices])
        ended: dict[int, Rollout] = {}
        for sampler, answer in self._answers(channel, {sampler: len(indices) for sampler, indices in dealt.items()}):
            made_progress()
            if answer.was_told_to_stop and not self._stop.received:
                os.kill(os.getpid(), signal.SIGTERM)
            for place, rollout in answer.rollouts.items():
                ended[index := dealt[sampler][place]] = rollout
                if on_finish:
                    on_finish(index, rollout)
        return [ended[index] for index in range(len(requests))]

    def _answers(self, channel: int, counts: Mapping[int, int]) -> Iterator[tuple[int, Answer]]:
        """As they arrive, until each sampler has given its count of replies."""
        arrived: SimpleQueue[tuple[int, Answer] | Future[None]] = SimpleQueue()

        def listen(sampler: int, count: int) -> None:
            while count:
                answer = _ANSWER.validate_python(self._link.receive(sampler, channel))
                arrived.put((sampler, answer))
                count -= len(answer.rollouts)

        for sampler, count in counts.items():
            in_background(partial(listen, sampler, count))[1].add_done_callback(arrived.put)
        for _ in counts:
            while not isinstance(item := arrived.get(), Future):
                yield item
            item.result()
