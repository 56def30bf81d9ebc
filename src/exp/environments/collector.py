"""Turn records into rollouts: one reply each, or a whole episode in an environment."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from operator import itemgetter
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from exp.config.components import factory
from exp.config.redaction import redact_error
from exp.config.schema import DatasetConfig, EnvConfig, RunConfig
from exp.data.chat.encoding import PromptEncoder
from exp.data.reading import load_encoder
from exp.data.records import Message, Text, as_messages, as_plain
from exp.data.rows import BadRow, Record
from exp.environments.protocol import Environment, EpisodeFailed, Step
from exp.environments.tools import Tools
from exp.errors import UserCodeError, UserError
from exp.progress import made_progress
from exp.rollout.record import Episode, Request, Rollout, SampleFunction
from exp.rollout.settings import derive_seed
from exp.user_code.calls import Timeout, call, copied
from exp.user_code.isolation import OwnSettings, loading, own_random_numbers
from exp.user_code.timeouts import TimedOut

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Draw:
    """One completion that is wanted."""

    record: Record
    group: int
    seed: int


@dataclass(frozen=True)
class RolloutCollector:
    encoder: PromptEncoder
    room: int | None  # the most tokens after which a turn still fits in the model's context
    config: EnvConfig | None = None
    new_environment: Callable[[], Environment] | None = None
    gives_rewards: bool = False
    policy_prompt: Callable[[Record], Text] = itemgetter("prompt")  # rewards read the record's own
    timeout: float | None = None  # seconds for one call of the environment
    settings: OwnSettings = field(default_factory=OwnSettings, compare=False, repr=False)

    def collect(self, draws: Sequence[Draw], sample: SampleFunction) -> tuple[list[Record], list[Rollout]]:
        """The records, with the prompts that the model really got, and their rollouts."""
        records, rollouts = self._collect(draws, sample)
        rendered = (self.encoder.for_record(record).render(record["prompt"]) for record in records)
        return records, [replace(rollout, prompt_text=text) for rollout, text in zip(rollouts, rendered, strict=True)]

    def _collect(self, draws: Sequence[Draw], sample: SampleFunction) -> tuple[list[Record], list[Rollout]]:
        if not (self.config and self.new_environment and draws):
            return [draw.record for draw in draws], sample(list(map(self._request, draws)))
        episodes = [_LiveEpisode(self, draw, self.config.max_turns) for draw in draws]
        at_once = self.config.max_episodes or len(episodes)
        self._for_each_episode(_LiveEpisode.make, episodes)
        pool = ThreadPoolExecutor(self.config.threads)
        try:
            each = partial(self._for_each_episode, mapped=pool.map if self.config.threads > 1 else map)
            for start in range(0, len(episodes), at_once):
                _run_together(episodes[start : start + at_once], sample, each)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # an error or Ctrl-C doesn't wait for a call that hangs
        return [episode.record for episode in episodes], [episode.rollout() for episode in episodes]

    def _for_each_episode(
        self,
        method: Callable[..., Any],
        episodes: Sequence["_LiveEpisode"],
        *more: Sequence[Any],
        mapped: Callable[..., Iterable[Any]] = map,
    ) -> list[Any]:
        """All of the environment's code runs in here."""
        seed_key = method.__name__, [episode.turn_seed for episode in episodes]
        with self.settings.applied(), own_random_numbers(seed_key, only_torch=True):
            return list(mapped(method, episodes, *more))

    def _request(self, draw: Draw) -> Request:
        return Request(
            tuple(self.encoder.for_record(draw.record).encode(self.policy_prompt(draw.record))), draw.group, draw.seed
        )


def call_environment(method: str, work: Callable[[], Any], timeout: float | None) -> Any:
    try:
        return call(f"env: {method}", work, Timeout("timeout.env", timeout))
    except (EpisodeFailed, UserError, UserCodeError):
        raise
    except Exception as error:
        raise UserCodeError(f"env: {method} raised {type(error).__name__}: {error}") from error
    finally:
        made_progress()


def _run_together(episodes: Sequence["_LiveEpisode"], sample: SampleFunction, each: Callable[..., Any]) -> None:
    with ExitStack() as stack:
        for episode in episodes:
            stack.callback(each, _LiveEpisode.close, [episode], mapped=map)
        each(_LiveEpisode.reset, episodes)
        for episode in episodes:
            episode.read_prompt()
        while live := [episode for episode in episodes if not episode.over]:
            steps = each(_LiveEpisode.step, live, sample([episode.request() for episode in live]))
            for episode, step in zip(live, steps, strict=True):  # not in the threads: a tokenizer serves one at a time
                episode.go_on(step)


class _LiveEpisode:
    """Tokens are only ever appended, so the model is trained on exactly what it read and wrote."""

    def __init__(self, collector: RolloutCollector, draw: Draw, max_turns: int) -> None:
        self.environment: Any = None
        self.record = draw.record
        self.over, self.failure = False, ""
        self._collector, self._draw, self._max_turns = collector, draw, max_turns
        self._encoder = collector.encoder.for_record(draw.record)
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

    @property
    def turn_seed(self) -> int:
        return derive_seed(self._draw.seed, len(self._replies)) if self._replies else self._draw.seed

    def make(self) -> None:
        assert self._collector.new_environment
        self.environment = self._call("__init__", self._collector.new_environment)

    def reset(self) -> None:
        prompt = None if self.failure else self._call("reset", partial(self.environment.reset, copied(self.record)))
        if prompt is not None and not (_is_text(prompt) and as_plain(prompt).strip()):
            raise UserError(f"env: reset returned {prompt!r:.80}. It must return text, messages or None.")
        if prompt and self._is_only_text(prompt, "the prompt"):
            self.record = {**self.record, "prompt": copied(prompt)}

    def read_prompt(self) -> None:
        try:
            self._prompt = tuple(self._encoder.encode(self.record["prompt"]))
        except BadRow as problem:
            raise UserError(f"env: the prompt that reset returned can't be used: {problem}") from None
        if not self._fits(0):
            raise UserError(
                f"env: reset returned a prompt of {len(self._prompt)} tokens, but the model's context leaves "
                f"{self._collector.room} beside the completion. Shorten it, or ask for shorter completions."
            )

    def request(self) -> Request:
        return Request((*self._prompt, *self._ids), self._draw.group, self.turn_seed, self._max_turns > 1)

    def step(self, reply: Rollout) -> Step:
        self._replies.append(reply)
        self._append(reply.completion_ids, reply)
        self._messages += as_messages(reply.text, "assistant")
        answer = None if self.failure else self._call("step", partial(self.environment.step, reply.text))
        return Step(None, None, True) if self.failure else _checked(answer)

    def go_on(self, step: Step) -> None:
        self._rewards += [] if step.reward is None else [float(step.reward)]
        self._metrics |= step.metrics
        self.over = True
        if step.done or step.observation is None or not self._is_only_text(step.observation, "an observation"):
            return
        ids = self._encoder.encode_observation(step.observation, self._replies[-1].stop == "end_token")
        self.over = self._cut_short = len(self._replies) == self._max_turns or not self._fits(len(ids))
        if not self.over:
            self._append(ids)
            self._messages += as_messages(step.observation)

    def close(self) -> None:
        if hasattr(self.environment, "close"):
            self._call("close", self.environment.close)

    def rollout(self) -> Rollout:
        reward = None if self.failure or not self._rewards else sum(self._rewards)
        counts = {"turns": len(self._replies), "unfinished": self._cut_short} if self._max_turns > 1 else {}
        outcome = {"failed": bool(self.failure), **({"timed_out": self._timed_out} if self._collector.timeout else {})}
        own = {f"own/{name}" if name in counts | outcome else name: value for name, value in self._metrics.items()}
        metrics = {**({} if self.failure else counts | own), **outcome}
        return replace(
            self._replies[-1],
            prompt_ids=self._prompt,
            completion_ids=tuple(self._ids),
            own_tokens=tuple(self._own),
            log_probs=tuple(self._log_probs),
            candidates=self._replies[-1].candidates and tuple(self._candidates),
            episode=Episode(reward, self._messages, metrics, self.failure),
        )

    def _is_only_text(self, text: Text, name: str) -> bool:
        """If not, the episode fails: the text may come from anywhere, so it is no reason to stop the run."""
        if _SURROGATE.search(as_plain(text)):
            self.failure = f"{name} has half of a surrogate pair"
        elif not self._encoder.is_raw and (marker := self._encoder.marker_in(text)):
            self.failure = f"{name} holds {marker}, which the model would take for the start or end of a turn"
        return not self.failure

    def _append(self, ids: Sequence[int], reply: Rollout | None = None) -> None:
        """Tokens that are not a reply's are the environment's."""
        self._ids += ids
        self._log_probs += (reply and reply.log_probs) or [math.nan] * len(ids)
        self._candidates += (reply and reply.candidates) or [(token,) for token in ids]
        self._own += [reply is not None] * len(ids)

    def _fits(self, more: int) -> bool:
        return self._collector.room is None or len(self._prompt) + len(self._ids) + more <= self._collector.room

    def _call(self, method: str, work: Callable[[], Any]) -> Any:
        try:
            return call_environment(method, work, self._collector.timeout)
        except (EpisodeFailed, TimedOut) as failure:
            self.failure = self.failure or redact_error(str(failure)) or "EpisodeFailed"
            self._timed_out |= isinstance(failure, TimedOut)
            return None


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
    # An environment may use the same list or dict again, in another turn or episode.
    return step._replace(observation=None if step.done else copied(step.observation), metrics=dict(step.metrics))


def load_collector(
    config: RunConfig, dataset: DatasetConfig, tokenizer: PreTrainedTokenizerBase, room: int | None
) -> RolloutCollector:
    options = dict(config.trainer.get("chat_template_kwargs") or {})
    if config.env is None:
        return RolloutCollector(load_encoder(tokenizer, dataset, options), room)
    settings, timeout = OwnSettings(), config.timeout.env
    with loading("env", settings):
        new: Callable[[], Any] = factory(config.env, "env", count_tokens=lambda text: len(tokenizer.tokenize(text)))
        environment = call_environment("__init__", new, timeout)
        call_environment("close", getattr(environment, "close", lambda: None), timeout)
    if missing := [name for name in ("reset", "step") if not callable(getattr(environment, name, None))]:
        raise UserError(f"env._target_={config.env.target} has no {missing[0]} method. It needs reset and step.")
    collector = partial(RolloutCollector, room=room, config=config.env, timeout=timeout, settings=settings)
    if isinstance(environment, Tools):
        encoder = load_encoder(tokenizer, dataset, {**options, "tools": environment.schemas()})
        environment.check_template(encoder)
        return collector(encoder, new_environment=partial(_new_tools, new, config))
    return collector(load_encoder(tokenizer, dataset, options), new_environment=new, gives_rewards=True)


def _new_tools(new: Callable[[], Tools], config: RunConfig) -> Tools:
    tools = new()
    tools.timeout, tools.checks_arguments = config.timeout.tool, config.dataset.rules.checks_tool_arguments
    return tools
