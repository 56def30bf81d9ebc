"""`algo=pairs`: make preference pairs, or demonstrations, from prompts."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from accelerate import PartialState
from accelerate.utils import gather_object
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from transformers import PreTrainedModel
from trl import GRPOConfig

from exp.algos.agent_teacher import TeacherBehindUrl, conversations_of
from exp.algos.base import SamplingAlgorithm, with_work, without_deepspeed
from exp.algos.pair_files import PairWriter
from exp.config.scale import FULL_COMPLETION_LENGTH, Sizes
from exp.config.schema import AGENT, RunConfig
from exp.config.trainer import HEEDED_WITHOUT_TRAINING, checked_trainer
from exp.data.chat.dialect import THINK, THOUGHT_END
from exp.data.chat.tool_calls import with_text_arguments
from exp.data.reading import load_encoder
from exp.data.records import TEMPLATE_OPTIONS, as_messages
from exp.data.rows import Record
from exp.data.splits import HoldOut, check_same_rows
from exp.environments.collector import RolloutCollector
from exp.errors import UserCodeError, UserError
from exp.job import Job, Trial
from exp.progress import made_progress
from exp.rewards.endpoint import ChatReply, Endpoint, Url, VariableName, chat_address, chat_replies
from exp.runs.compute import clock
from exp.runs.files import Row, last_row
from exp.tasks.actor import Actor, draws_for
from exp.tasks.normalization import normalize_rewards
from exp.tasks.part import Part
from exp.tasks.task import Task
from exp.training.estimates.facts import Facts
from exp.training.estimates.memory import estimate
from exp.training.estimates.needs import Needs
from exp.training.estimates.plan import (
    describe_own_sampler,
    describe_sampling_run,
    describe_temperature,
)
from exp.training.estimates.sizes import with_reply_limit
from exp.training.estimates.trials import show_sample
from exp.training.estimates.work import Tally

Prompts = Sequence[tuple[int, Record]]  # each with its number in the dataset
Teacher = Callable[[Prompts], list[list[Row]]]  # for each prompt, samples from the best to the worst


@dataclass
class MakePairs(SamplingAlgorithm):
    """It trains nothing and holds no prompt out. The labels are a model's, so read some before you train on them.

    Pairs with the same reply twice, equal rewards or an empty chosen reply are left out and counted, and so are replies
    that a server refuses.

    Args:
        method: `teacher` chooses a reply written under the system prompt `positive` over one written under `negative`.
            `best_of_n` takes the best and the worst of `samples` replies, by the reward. `demonstrations` writes one
            reply under `positive`, for SFT. `episodes` runs `env=agent`, and keeps as demonstrations each prompt's best
            episode that neither failed nor was cut off, unless it has the lowest possible reward.
        positive: The system prompt of the chosen reply or the demonstration. The student never sees it. `''` gives
            none.
        negative: The system prompt of the rejected reply.
        samples: Replies or episodes for each prompt, for `best_of_n` and `episodes`.
        temperature: The temperature of the replies.
        prompts_per_step: The results are saved after this many prompts, and a resumed run asks for none of them again.
        url: An OpenAI-compatible server as the teacher, such as `http://localhost:8000/v1`. `model.path` then lends
            only its tokenizer. With `null`, `model.path` is the teacher.
        served_model: The model's name on that server.
        key_variable: The environment variable that holds the server's key.
        timeout: Seconds to wait for the server's answer.
        retries: The most retries of one request, as for `reward.http.retries`.
        threads: The most requests in flight.
        keep_thoughts: Some servers return a model's reasoning apart from its reply. This puts it back in front, between
            `<think>` and `</think>`.
    """

    method: Literal["teacher", "best_of_n", "demonstrations", "episodes"] = "teacher"
    positive: str = "Give a helpful, correct and complete answer."
    negative: str = "Give a careless answer that is vague or wrong."
    samples: PositiveInt = 4
    temperature: NonNegativeFloat = 1.0
    prompts_per_step: PositiveInt = 16
    url: Url | None = None
    served_model: str | None = None
    key_variable: VariableName | None = None
    timeout: PositiveFloat = 120
    retries: NonNegativeInt | None = None
    threads: PositiveInt = 8
    fast: bool = True
    max_rows: PositiveInt | None = None
    token_budget: PositiveInt | None = None
    keep_thoughts: bool = False

    name = "pairs"
    quick_sizes = Sizes(trainer={"max_completion_length": 256})
    full_sizes = Sizes(trainer={"max_completion_length": FULL_COMPLETION_LENGTH}, algo={"prompts_per_step": 256})

    def __post_init__(self) -> None:
        self.needs_reward = self.method in ("best_of_n", "episodes")

    @property
    def _system_prompts(self) -> list[str]:
        """One for each reply that the teacher writes. With none, replies are sampled and scored."""
        return {"teacher": [self.positive, self.negative], "demonstrations": [self.positive]}.get(self.method, [])

    def hold_out(self, config: RunConfig) -> HoldOut:
        return False

    def survey(self, job: Job) -> Facts:
        facts = super().survey(self._scored(job))
        return facts if self.needs_reward else replace(facts, parts={"": replace(facts.parts[""], rewards={})})

    def with_fitted_sizes(self, config: RunConfig, facts: Facts) -> RunConfig:
        return with_reply_limit(config, facts)

    def complete(self, config: RunConfig) -> RunConfig:
        problems = {
            "algo=pairs plays in no environment. Set env=none.": config.env and config.env.target != AGENT,
            "algo=pairs runs an agent only for its best episodes. Set algo.method=episodes.": config.env
            and self.method != "episodes",
            "algo.method=episodes runs an agent. Set env=agent.": self.method == "episodes" and not config.env,
            "algo.method=best_of_n needs two replies. Raise algo.samples.": self.method == "best_of_n"
            and self.samples < 2,
            "algo.method=best_of_n samples from model.path. Remove algo.url.": self.url and self.method == "best_of_n",
            "A server has no weights to measure a reward's scale with. Remove reward.NAME.normalize=measured.": self.url
            and self.needs_reward
            and any(reward.normalize == "measured" for reward in config.reward.values()),
            "algo.served_model and algo.key_variable are for a server. Set algo.url.": not self.url
            and (self.served_model or self.key_variable),
            "algo.keep_thoughts is for a server: a local teacher's are always kept. Remove it.": not self.url
            and self.keep_thoughts,
            "algo.method=best_of_n needs replies that differ. Raise algo.temperature.": self.method == "best_of_n"
            and not self.temperature,
            "algo.positive and algo.negative are the system prompts. Set dataset.system_prompt=null.": (
                self._system_prompts and config.dataset.system_prompt
            ),
        }
        for name in config.trainer:
            problems[f"algo=pairs trains nothing. Remove trainer.{name}."] = name not in HEEDED_WITHOUT_TRAINING
        if problem := next((text for text, applies in problems.items() if applies), None):
            raise UserError(problem)
        trainer = checked_trainer(config.trainer, GRPOConfig)
        sampling = config.eval.model_copy(update={"max_new_tokens": trainer["max_completion_length"]})
        return without_deepspeed(config).model_copy(update={"trainer": trainer, "eval": sampling})

    def run(self, job: Job) -> None:
        task = self._task(job)
        prompts, size = task.splits.train, self.prompts_per_step
        steps, done = math.ceil(len(prompts) / size), last_row(job.folder.metrics)
        if done:
            check_same_rows(job.folder.read_record().data, task.splits.whole_fingerprint)
        teacher, ranks = self._teacher(task, resumed=bool(done)), PartialState()
        ranks.wait_for_everyone()  # all have read how far it had come
        clock.enter("sampling")
        with closing(PairWriter(task, done, steps, self.method)) as writer:
            for step in range(done.get("step", 0), steps):
                numbers = range(step * size, min((step + 1) * size, len(prompts)))
                mine = [(number, prompts[number]) for number in numbers[ranks.process_index :: ranks.num_processes]]
                made = dict(gather_object([(n, ranked) for (n, _), ranked in zip(mine, teacher(mine), strict=True)]))
                writer.add(step + 1, [(prompts[number], made[number]) for number in numbers])
                made_progress()
        writer.finish()

    def rehearse(self, job: Job, trial: Trial) -> Needs:
        task = self._task(job)
        if self.url:
            self._teacher(task, resumed=False)
            if self.method == "episodes":
                show_sample(task, trial)
            return Needs()
        model = task.policy.load_start()
        job.say([*task.plan(model), *describe_sampling_run(task, describe_own_sampler(task), task.eval_sampling)])
        for collector in _collectors_with(task, self._system_prompts) or [task.dataset.collector]:
            show_sample(task.with_dataset(collector=collector), trial)
        return with_work(estimate(task, model), task, model, lambda tally: self._count(tally, task.dataset))

    def _count(self, tally: Tally, part: Part) -> None:
        prompts, group = len(part.splits.train), 1 if self._system_prompts else self.samples
        at_once = min(prompts, self.prompts_per_step)
        replies = tally.replies(part, at_once, group, part.eval_sampling.max_new_tokens)
        tally.sample("sampling", part, replies, prompts / at_once * max(1, len(self._system_prompts)))
        tally.reward("rewards", part, replies, prompts / at_once)

    def _scored(self, job: Job) -> Job:
        return job if self.needs_reward else job.with_config(reward={})

    def _task(self, job: Job) -> Task:
        task = self.load_task(self._scored(job), hold_out=False)
        return task.with_dataset(eval_sampling=replace(task.eval_sampling, temperature=self.temperature))

    def _teacher(self, task: Task, resumed: bool) -> Teacher:
        job, system_prompts = task.job, self._system_prompts
        if self.url:
            address = chat_address(self.url)
            endpoint = Endpoint(address, self.key_variable, self.timeout, self.retries, "algo", self.threads)
            settings = {"temperature": self.temperature, "max_completion_tokens": task.eval_sampling.max_new_tokens}
            job.say([("teacher", address), ("data", task.splits.origin), ("", task.splits.describe())])
            job.say([describe_temperature(task.eval_sampling)])
            named = {"model": self.served_model} if self.served_model else {}
            if setup := task.dataset.collector.agent:
                setup.agent.withheld = self.key_variable
                server = TeacherBehindUrl(endpoint, settings | named, self.threads, self.keep_thoughts)
                part = replace(
                    task.dataset, collector=replace(task.dataset.collector, agent=replace(setup, teacher=server))
                )
                return partial(_ranked, Actor(part, lambda: nullcontext(lambda *_: [])), self.samples, job.config.seed)
            return partial(RemoteTeacher(endpoint, settings | named, self.keep_thoughts).reply_with, system_prompts)
        local = LocalTeacher(task, task.load_for_sampling())
        job.say([describe_temperature(task.eval_sampling)])
        normalize_rewards(task, local.model, job.folder.path if resumed else None)
        if system_prompts:
            return partial(local.reply_with, system_prompts)
        return partial(_ranked, Actor.of(task.dataset, local.model, task.eval_sampling), self.samples, job.config.seed)


def _ranked(actor: Actor, samples: int, seed: int, prompts: Prompts) -> list[list[Row]]:
    """The row of an agent's episode has its `conversations` too."""
    _, rollouts, rows = actor.roll_out(draws_for(prompts, range(samples), seed), in_groups=True)
    rows = [
        {**row, "reward": total, **({"conversations": conversations_of(r.episode.calls)} if r.episode else {})}
        for row, r, total in zip(rows, rollouts, actor.part.rewards.totals(rows, samples), strict=True)
    ]
    groups = (rows[start : start + samples] for start in range(0, len(rows), samples))
    return [
        sorted((row for row in group if row["reward"] is not None), key=lambda row: -row["reward"]) for group in groups
    ]


@dataclass(frozen=True)
class LocalTeacher:
    """The model at `model.path`."""

    task: Task
    model: PreTrainedModel

    def reply_with(self, system_prompts: Sequence[str], prompts: Prompts) -> list[list[Row]]:
        collectors = _collectors_with(self.task, system_prompts)
        sides = [self._roll_out(collector, prompts, [n]) for n, collector in enumerate(collectors)]
        return [list(pair) for pair in zip(*sides, strict=True)]

    def _roll_out(self, collector: RolloutCollector, prompts: Prompts, samples: Sequence[int]) -> list[Row]:
        actor = Actor.of(replace(self.task.dataset, collector=collector), self.model, self.task.eval_sampling)
        return actor.roll_out(draws_for(prompts, samples, self.task.job.config.seed)).rows


def _collectors_with(task: Task, system_prompts: Sequence[str]) -> list[RolloutCollector]:
    config = task.job.config
    datasets = (config.dataset.model_copy(update={"system_prompt": text}) for text in system_prompts)
    options = config.trainer.get("chat_template_kwargs")
    return [
        replace(task.dataset.collector, encoder=load_encoder(task.policy.tokenizer, data, options)) for data in datasets
    ]


@dataclass(frozen=True)
class RemoteTeacher:
    """A server with OpenAI's chat completions."""

    endpoint: Endpoint
    settings: dict[str, Any]  # of every request
    keeps_thoughts: bool = False

    def reply_with(self, system_prompts: Sequence[str], prompts: Prompts) -> list[list[Row]]:
        asked = [(text, record) for _, record in prompts for text in system_prompts]
        replies = dict(chat_replies(self.endpoint, self.settings, [self._request(*one) for one in asked]))
        if len(prompts) > 2 and all(reply.refusal for reply in replies.values()):  # so it isn't the prompts' fault
            raise UserCodeError(replies[0].refusal)
        rows = [self._row(record, replies[place]) for place, (_, record) in enumerate(asked)]
        return [rows[start : start + len(system_prompts)] for start in range(0, len(rows), len(system_prompts))]

    def _request(self, system_prompt: str, record: Record) -> dict[str, Any]:
        first, *rest = messages = as_messages(record["prompt"])
        if system_prompt and first["role"] == "system":  # many templates refuse two
            system_prompt, messages = f"{system_prompt}\n\n{first['content']}", rest
        system = as_messages(system_prompt, "system") if system_prompt else []
        return {**_options(record), "messages": [*system, *map(with_text_arguments, messages)]}

    def _row(self, record: Record, reply: ChatReply) -> Row:
        text, stop = reply.text, "length" if reply.was_cut else "end_token"
        if self.keeps_thoughts and reply.thought:
            is_thinking = reply.was_cut and not text
            text = f"{THINK}\n{reply.thought.strip()}" + ("" if is_thinking else f"\n{THOUGHT_END}\n\n{text.lstrip()}")
        row = {"prompt": record["prompt"], "completion": text, "stop": stop, "rewards": {}}
        if reply.refusal:
            return row | {"failure": "refused by the server", "refusal": reply.refusal}
        if reply.is_withheld or (reply.thought and not (text or reply.tool_calls)):
            return row | {"failure": "a reply withheld by the server"}
        return row | {"tool_calls": reply.tool_calls} if reply.tool_calls else row


def _options(record: Record) -> dict[str, Any]:
    """The row's tools and template arguments, under the names that servers give them."""
    variables = dict(record.get(TEMPLATE_OPTIONS) or {})
    options = {"tools": variables.pop("tools", None), "chat_template_kwargs": variables}
    return {name: value for name, value in options.items() if value}
