"""A trainer's side of the samplers."""

import itertools
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from weakref import WeakSet

from pydantic import TypeAdapter
from torch import nn

from exp.progress import made_progress
from exp.rollout.link import ORDERS, Link
from exp.rollout.record import Request, Rollout, SampleFunction
from exp.rollout.settings import Sampling
from exp.runs.stop import Stop
from exp.training.experience.remote.protocol import Answer, NewWeights, Session, Setup
from exp.training.experience.remote.weights import buckets_of, send_weights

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
        self, channel: int, places: dict[int, int], requests: Sequence[Request], on_finish: object = None
    ) -> list[Rollout]:
        """Groups are dealt in turn. One stays with its sampler, which has its prompt and its earlier turns."""
        link = self._link
        for request in requests:
            places.setdefault(request.group, link.samplers[(link.rank + len(places)) % len(link.samplers)])
        for sampler in link.samplers:
            link.send(sampler, channel, [request for request in requests if places[request.group] == sampler])
        answers = {sampler: _ANSWER.validate_python(link.receive(sampler, channel)) for sampler in link.samplers}
        made_progress()
        if any(answer.was_told_to_stop for answer in answers.values()) and not self._stop.received:
            os.kill(os.getpid(), signal.SIGTERM)
        rollouts = {sampler: iter(answer.rollouts) for sampler, answer in answers.items()}
        return [next(rollouts[places[request.group]]) for request in requests]
