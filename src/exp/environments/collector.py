"""Turn records into rollouts: one reply each, or a whole episode in an environment."""

import asyncio
import inspect
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any

from transformers import PreTrainedTokenizerBase

from exp.config.components import factory
from exp.config.parts import data_key
from exp.config.schema import DatasetConfig, EnvConfig, RunConfig
from exp.data.chat.encoding import PromptEncoder
from exp.data.reading import load_encoder
from exp.data.records import Text
from exp.data.rows import Record
from exp.environments.agents.chat import NO_TOOLS, ChatFormat
from exp.environments.agents.episode import AgentEpisode, AgentSetup
from exp.environments.agents.program import Agent
from exp.environments.episode import Arena, LiveEpisode, call_environment, close_environment
from exp.environments.episode import Draw as Draw
from exp.environments.protocol import Environment
from exp.environments.scheduler import Scheduler
from exp.environments.tools import Tools, declared_tools
from exp.errors import UserError
from exp.rollout.record import Request, Rollout, SampleFunction
from exp.user_code.calls import Timeout
from exp.user_code.isolation import OwnSettings, loading, own_random_numbers

OnCollected = Callable[[int, Record, Rollout], None]  # with the draw's index

_EPISODE_REWARD = "exp.rewards.episode.EpisodeReward"
_MOST_WAITING = 256  # episodes in async calls at once, unless env.max_episodes says otherwise
_PATIENCE = 0.05  # seconds. Calls that end within this of each other go on in one batch.
_AGENTS_PATIENCE = 0.25  # since their clients take turns at the interpreter


@dataclass(frozen=True)
class RolloutCollector:
    encoder: PromptEncoder
    room: int | None  # the most tokens after which a turn still fits in the model's context
    config: EnvConfig | None = None
    new_environment: Callable[[], Environment] | None = None
    gives_rewards: bool = False
    policy_prompt: Callable[[Record], Text] = itemgetter("prompt")  # rewards read the record's own
    timeout: float | None = None  # seconds for one call of the environment
    overlaps: bool = False  # whether episodes go each at its own pace, since they wait on async code or threads
    needs_main_thread: bool = False  # for the user's plain functions, which may set an alarm or use SQLite
    chat: ChatFormat | None = None  # reads calls of the tools that the environment declares
    agent: AgentSetup | None = None
    settings: OwnSettings = field(default_factory=OwnSettings, compare=False, repr=False)

    def collect(
        self, draws: Sequence[Draw], sample: SampleFunction, on_finish: OnCollected | None = None
    ) -> tuple[list[Record], list[Rollout]]:
        """The records, with the prompts that the model really got, and their rollouts.

        `on_finish` gets each as it ends, on this thread, and perhaps from inside the sampler.
        """
        ended: dict[int, tuple[Record, Rollout]] = {}

        def finish(index: int, record: Record, rollout: Rollout) -> None:
            if index not in ended:
                text = self.encoder.for_record(record).render(record["prompt"])
                ended[index] = record, replace(rollout, prompt_text=text)
                if on_finish:
                    on_finish(index, *ended[index])

        def finish_reply(index: int, reply: Rollout) -> None:
            finish(index, draws[index].record, reply)

        if self.config and self.agent and draws:
            self._run_agents(draws, sample, finish)
        elif self.config and self.new_environment and draws:
            self._play(draws, sample, finish)
        else:
            requests = list(map(self._request, draws))
            for index, reply in enumerate(sample(requests, finish_reply) if on_finish else sample(requests)):
                finish_reply(index, reply)
        return [ended[index][0] for index in range(len(draws))], [ended[index][1] for index in range(len(draws))]

    def _play(self, draws: Sequence[Draw], sample: SampleFunction, finish: OnCollected) -> None:
        assert self.config and self.new_environment
        config, scheduler = self.config, Scheduler(sample, self._isolated, _PATIENCE if self.overlaps else None)
        with ExitStack() as stack:
            pool = ThreadPoolExecutor(config.threads) if config.threads > 1 else None
            if pool:  # an error or Ctrl-C doesn't wait for a call that hangs
                stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            if self.overlaps:
                stack.enter_context(self._isolated_beside_sampler())
            limit, slots = Timeout("timeout.env", self.timeout), asyncio.Semaphore(config.max_episodes or _MOST_WAITING)
            arena = Arena(scheduler, self.new_environment, config.max_turns, self.room, limit, pool, slots, self.chat)
            episodes = [LiveEpisode(arena, n, d, self.encoder.for_record(d.record)) for n, d in enumerate(draws)]
            stack.callback(self._abandon, episodes)
            plays, at_once = [(n, e.play) for n, e in enumerate(episodes)], config.max_episodes or len(draws)
            size = len(draws) if self.overlaps else at_once  # with no waits, whole waves keep the batches full
            for start in range(0, len(draws), size):
                wave = plays[start : start + size]
                scheduler.run(wave, at_once, lambda n: finish(n, episodes[n].record, episodes[n].rollout()))

    def _run_agents(self, draws: Sequence[Draw], sample: SampleFunction, finish: OnCollected) -> None:
        from exp.environments.agents.server import ChatServer  # no other run needs the web framework

        assert self.config and self.agent
        setup = self.agent
        scheduler, server = Scheduler(sample, self._isolated, _AGENTS_PATIENCE), ChatServer()
        episodes = [
            AgentEpisode(setup, server, scheduler, n, draw, self.encoder.for_record(draw.record), self.room)
            for n, draw in enumerate(draws)
        ]
        with self._isolated_beside_sampler():
            scheduler.run(
                [(n, episode.play) for n, episode in enumerate(episodes)],
                setup.agent.episodes_at_once(self.config),
                lambda n: finish(n, episodes[n].record, episodes[n].rollout()),
                beside=server.running(),
            )

    @contextmanager
    def _isolated_beside_sampler(self) -> Iterator[None]:
        with self.settings.applied_beside_sampler(), own_random_numbers(only_torch=True):
            yield

    def _abandon(self, episodes: Sequence[LiveEpisode]) -> None:
        with self.settings.applied(), own_random_numbers(only_torch=True), ExitStack() as stack:
            for episode in episodes:
                stack.callback(episode.abandon)

    @contextmanager
    def _isolated(self, keys: list[tuple[str, int]]) -> Iterator[None]:
        """Around a round of the environment's plain calls, each known by its method and its turn's seed."""
        with self.settings.applied(), own_random_numbers((keys[0][0], [seed for _, seed in keys]), only_torch=True):
            yield

    def _request(self, draw: Draw) -> Request:
        return Request(
            tuple(self.encoder.for_record(draw.record).encode(self.policy_prompt(draw.record))), draw.group, draw.seed
        )


def load_collector(
    config: RunConfig,
    dataset: DatasetConfig,
    tokenizer: PreTrainedTokenizerBase,
    room: int | None,
    note: Callable[[str], None] = print,
) -> RolloutCollector:
    options = dict(config.trainer.get("chat_template_kwargs") or {})
    if config.env is None:
        return RolloutCollector(load_encoder(tokenizer, dataset, options), room)
    settings, timeout = OwnSettings(), config.timeout.env
    with loading("env", settings):
        new: Callable[[], Any] = factory(config.env, "env", count_tokens=lambda text: len(tokenizer.tokenize(text)))
        environment = call_environment("__init__", new, Timeout("timeout.env", timeout))
        close_environment(environment, Timeout("timeout.env", timeout))
    if isinstance(environment, Agent):
        encoder = load_encoder(tokenizer, dataset, options)
        setup = _agent_setup(environment, config, encoder, note)
        return RolloutCollector(encoder, room, config.env, agent=setup, settings=settings)
    if missing := [name for name in ("reset", "step") if not callable(getattr(environment, name, None))]:
        raise UserError(f"env._target_={config.env.target} has no {missing[0]} method. It needs reset and step.")
    overlaps = config.env.threads > 1 or _is_async(environment)
    collector = partial(
        RolloutCollector,
        room=room,
        config=config.env,
        timeout=timeout,
        overlaps=overlaps,
        needs_main_thread=config.env.threads == 1 and _has_plain_code(environment),
        settings=settings,
    )
    if isinstance(environment, Tools):
        encoder = load_encoder(tokenizer, dataset, {**options, "tools": environment.schemas()})
        environment.check_template(encoder)
        return collector(encoder, new_environment=partial(_new_tools, new, config))
    encoder, chat = load_encoder(tokenizer, dataset, options), None
    if tools := declared_tools(environment):
        encoder, chat = encoder.with_options({"tools": tools}), _chat_format(encoder, "An environment with tools")
        _check_declared_tools(chat)
    elif getattr(environment, "tools", None):
        note("the model is not shown the environment's `tools`, since its step has no parameter tool_calls")
    return collector(encoder, new_environment=new, gives_rewards=True, chat=chat)


def _agent_setup(agent: Agent, config: RunConfig, encoder: PromptEncoder, note: Callable[[str], None]) -> AgentSetup:
    assert config.env
    if agent.is_plain and config.env.threads == 1:
        note(
            "the agent plays one episode at a time, so no replies are sampled together, which is slow. "
            "If it is thread-safe, set env.threads=64; or make it async"
        )
    may_pay = not config.reward or any(reward.target == _EPISODE_REWARD for reward in config.reward.values())
    _chat_format(encoder, "env=agent")
    return AgentSetup(agent, config.env.max_turns, config.timeout.env, may_pay, note)


def _chat_format(encoder: PromptEncoder, user: str) -> ChatFormat:
    if not encoder.chat:
        raise UserError(f"{user} needs a chat template. Use a chat model, or give {data_key()}.template=FILE.")
    chat = ChatFormat.of(encoder)
    if chat.response_template:  # saved with the model, so that `transformers serve` reads its calls too
        encoder.tokenizer.response_template = chat.response_template
    return chat


def _check_declared_tools(chat: ChatFormat) -> None:
    """A result's tokens are appended to the reply's, so the template must write it whatever came before."""
    if not chat.response_template:
        raise UserError(f"env: it declares tools. {NO_TOOLS.format(data_key())}")
    result = {"role": "tool", "name": "calendar", "tool_call_id": "0" * 9, "content": "sunny"}
    with suppress(UserError):
        if "sunny" in chat.encoder.tokenizer.decode(chat.encoder.encode_observation([result], True)):
            return
    raise UserError(
        "env: it declares tools, but the chat template can't write a tool's result apart from its call. "
        f"Use env=agent, choose another model, or give {data_key()}.template=FILE."
    )


def _is_async(environment: Any) -> bool:
    methods = (getattr(environment, name, None) for name in ("reset", "step", "close"))
    return any(map(inspect.iscoroutinefunction, methods)) or (isinstance(environment, Tools) and environment.overlaps)


def _has_plain_code(environment: Any) -> bool:
    """Of the user's."""
    methods = filter(None, (getattr(environment, name, None) for name in ("reset", "step", "close")))
    functions = (*methods, *(environment.functions if isinstance(environment, Tools) else ()))
    plain = (function for function in functions if not inspect.iscoroutinefunction(function))
    return any(not str(getattr(function, "__module__", "")).startswith("exp.") for function in plain)


def _new_tools(new: Callable[[], Tools], config: RunConfig) -> Tools:
    tools = new()
    tools.timeout, tools.checks_arguments = config.timeout.tool, config.dataset.rules.checks_tool_arguments
    return tools
