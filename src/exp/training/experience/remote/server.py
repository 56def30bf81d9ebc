"""All that a sampler does: load the policy, and then follow rank 0's orders."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from queue import SimpleQueue

import torch
from pydantic import TypeAdapter
from torch import Tensor
from transformers import PreTrainedModel

from exp.job import Job
from exp.models.policy import PolicyLoader
from exp.progress import made_progress
from exp.rollout.link import ORDERS, Link
from exp.rollout.record import Request, Rollout, SampleFunction
from exp.rollout.sampler import Sampler
from exp.rollout.scorer import language_model
from exp.rollout.settings import Stopper
from exp.training.experience.remote.protocol import Answer, NewWeights, Order, Session, Setup
from exp.training.experience.remote.weights import receive_weights
from exp.training.experience.vllm import backends
from exp.training.experience.vllm.settings import request_settings
from exp.training.experience.vllm.weights import PolicyWeights
from exp.training.preparation import head_in_float32, load_trainable

Weights = Mapping[str, Tensor]
Shares = Mapping[int, Sequence[Request]]  # by trainer
_ORDER: TypeAdapter[Order] = TypeAdapter(Order)
_REQUESTS: TypeAdapter[list[Request] | None] = TypeAdapter(list[Request] | None)


def serve(job: Job, link: Link) -> None:
    job.stop.defer()  # the trainers need it until they have saved
    loader = PolicyLoader(job.config.model, job.config.hardware, job.device)
    model = load_trainable(job, loader)
    setup = TypeAdapter(Setup).validate_python(link.receive(0, ORDERS))
    worker = (_WithVLLM if setup.vllm else _WithOurSampler)(loader, model, setup, job.device)
    link.send(0, ORDERS, worker.problem)
    loaded = None
    for session, weights in _sessions(link):
        if session.version != loaded:
            worker.load(weights)
            loaded = session.version
        with worker.serving(session) as sample:
            _answer(job, link, session.channel, sample)


def _answer(job: Job, link: Link, channel: int, sample: SampleFunction) -> None:
    """Round after round, until every trainer has left the session."""
    trainers: Sequence[int] = link.trainers
    while trainers:
        heard = {trainer: _REQUESTS.validate_python(link.receive(trainer, channel)) for trainer in trainers}
        shares = {trainer: share for trainer, share in heard.items() if share is not None}
        if any(shares.values()):
            _answer_round(job, link, channel, sample, shares)
        trainers = list(shares)


def _answer_round(job: Job, link: Link, channel: int, sample: SampleFunction, shares: Shares) -> None:
    """A thread sends the replies as they end, so that sampling waits for no trainer."""
    askers = [(trainer, place) for trainer, share in shares.items() for place in range(len(share))]
    ended = {trainer: deque[tuple[int, Rollout]]() for trainer in shares}
    sent: dict[int, Future[None]] = {}

    def send(trainer: int) -> None:
        if rollouts := dict(ended[trainer].popleft() for _ in range(len(ended[trainer]))):
            link.send(trainer, channel, Answer(rollouts, bool(job.stop.received)))

    def hand_over(index: int, rollout: Rollout) -> None:
        if index not in sent:
            trainer, place = askers[index]
            ended[trainer].append((place, rollout))
            sent[index] = sender.submit(send, trainer)

    with ThreadPoolExecutor(1) as sender:
        for index, rollout in enumerate(sample([shares[trainer][place] for trainer, place in askers], hand_over)):
            hand_over(index, rollout)
    for future in sent.values():
        future.result()


def _sessions(link: Link) -> Iterator[tuple[Session, Weights]]:
    """A thread takes the orders, so that the trainers hand over new weights without waiting for a session's end."""
    waiting: SimpleQueue[tuple[Session, Weights] | Exception | None] = SimpleQueue()

    def listen() -> None:
        try:
            with torch.cuda.stream(torch.cuda.Stream(link.device)) if link.device.type == "cuda" else nullcontext():
                for session in _with_their_weights(link):
                    waiting.put(session)
            waiting.put(None)
        except Exception as error:
            waiting.put(error)

    threading.Thread(target=listen, daemon=True).start()
    while item := waiting.get():
        if isinstance(item, Exception):
            raise item
        yield item


def _with_their_weights(link: Link) -> Iterator[tuple[Session, Weights]]:
    versions: dict[int, Weights] = {}
    while order := _ORDER.validate_python(link.receive(0, ORDERS)):
        if isinstance(order, NewWeights):
            versions = {version: versions[version] for version in order.still_used}
            versions[order.version] = receive_weights(link, order.buckets)
        else:
            yield order, versions[order.version]


def _put_in(model: PreTrainedModel, weights: Weights, device: torch.device | str) -> None:
    """In the trainers' dtype, which DeepSpeed may have changed."""
    for name, value in weights.items():
        model.get_parameter(name).data = value.to(device)
    made_progress()


class _WithOurSampler:
    def __init__(self, loader: PolicyLoader, model: PreTrainedModel, setup: Setup, device: torch.device) -> None:
        self._model, self._device = model if loader.config.quantization else model.to(device), device
        if setup.head_in_float32:
            head_in_float32(language_model(model))
        self._sampler = Sampler(loader.tokenizer, setup.speed, loader.precision.compute)
        self.problem = self._sampler.check_fast_path(model, setup.sequence_bound)

    def load(self, weights: Weights) -> None:
        _put_in(self._model, weights, self._device)

    def serving(self, session: Session) -> AbstractContextManager[SampleFunction]:
        return self._sampler.serving(self._model, session.sampling)


class _WithVLLM:
    """The policy stays in RAM. An adapter is added to its weights on the device, one at a time."""

    problem = None

    def __init__(self, loader: PolicyLoader, model: PreTrainedModel, setup: Setup, device: torch.device) -> None:
        assert setup.vllm
        self._loader, self._model, self._device = loader, model, device
        self._llm = backends.start_alone(setup.vllm, device)

    def load(self, weights: Weights) -> None:
        _put_in(self._model, weights, self._device if self._loader.config.lora else "cpu")
        backends.load_weights(self._llm, PolicyWeights(self._model, self._loader.precision.compute))

    def serving(self, session: Session) -> AbstractContextManager[SampleFunction]:
        stopper, settings = Stopper(self._loader.tokenizer, session.sampling), request_settings(session.sampling)

        def sample(requests: Sequence[Request], _: object = None) -> list[Rollout]:
            replies = backends.generate(self._llm, requests, settings, session.with_candidates)
            return [stopper.finish(request, *reply) for request, reply in zip(requests, replies, strict=True)]

        return nullcontext(sample)
