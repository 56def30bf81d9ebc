"""The parts that every sampling algorithm needs: a policy, prompts, rewards, and an evaluation over them."""

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedModel, TrainerState

from exp.config.limits import check_evaluation_size
from exp.config.preferences import preference_of
from exp.config.schema import RunConfig
from exp.data.columns import column_of, value_at
from exp.data.encoding import PromptEncoder
from exp.data.rows import Record
from exp.data.splits import Splits, load_splits
from exp.environments.collector import RolloutCollector
from exp.environments.loading import load_collector
from exp.errors import UserError
from exp.evaluation.evaluator import Evaluation, Evaluator, Policy
from exp.job import Job
from exp.models.policy import PolicyLoader
from exp.models.tokenizer import declared_end_ids
from exp.private import own_attention_kernel
from exp.progress import made_progress
from exp.rewards.combined import Rewards, prompt_readers
from exp.rewards.episode import EpisodeReward
from exp.rewards.model import RewardModel
from exp.rewards.verifiable import Accuracy
from exp.rollout.sampler import Sampler, Speed
from exp.rollout.settings import Sampling
from exp.runs.sources import precision_changes, prompting_changes
from exp.user_code.calls import exits_as_errors

DEFAULT_COMPLETION_LENGTH = 20
_AS_MEASURED = ", normalized as measured"


@dataclass(frozen=True)
class Task:
    job: Job
    policy: PolicyLoader
    collector: RolloutCollector
    splits: Splits
    rewards: Rewards
    sampler: Sampler
    eval_sampling: Sampling
    warnings: tuple[str, ...] = ()  # for the plan

    @classmethod
    def load(cls, job: Job, speed: Speed, fewest_training_prompts: int = 0, hold_out: bool = True) -> "Task":
        """Check the cheap things first. The policy's weights are left for the caller to load."""
        config = job.config
        policy = PolicyLoader(config.model, config.hardware, job.device)
        collector = load_collector(config, policy.tokenizer, _room_for_prompt(config, policy))
        readers = prompt_readers(config.reward, config.dataset.bounds_length)
        splits = load_splits(config.dataset, collector.encoder, collector.room, readers=readers, hold_out=hold_out)
        check_evaluation_size(config, len(splits.held_out))
        if len(splits.train) < fewest_training_prompts:
            raise UserError(
                f"A batch takes {fewest_training_prompts} prompts, but the dataset has {splits.describe()}. "
                "Add prompts, lower dataset.eval_size, or lower trainer.gradient_accumulation_steps or "
                "trainer.per_device_train_batch_size."
            )
        rewards = Rewards.load(config.reward, splits.train.column_names, job.device, config.timeout.reward)
        rewards = rewards.preferring(preference_of(config) or {})
        _check_episode_reward(config, collector, rewards)
        warnings = _check_answers(config, splits, rewards)
        _check_paths(splits, rewards)
        sampling = Sampling(
            max_new_tokens=config.eval.max_new_tokens or DEFAULT_COMPLETION_LENGTH,
            end_ids=declared_end_ids(policy.source) | set(collector.encoder.end_ids),
            stop_strings=splits.stop_strings,
            temperature=config.eval.temperature,
            skip_special_tokens=config.dataset.read_as_version == 1,
        )
        # What ends a reply is part of the task, so evaluation shares it with training.
        sampling = with_stops(sampling, config.trainer.get("generation_kwargs") or {})
        sampler = Sampler(policy.tokenizer, speed, policy.precision.compute)
        return cls(job, policy, collector, splits, rewards, sampler, sampling, warnings)

    @property
    def encoder(self) -> PromptEncoder:
        return self.collector.encoder

    @property
    def longest_sequence(self) -> int:
        """As far as is known beforehand, which leaves out an environment's own text."""
        config = self.job.config
        turns = config.env.max_turns if config.env else 1
        return self.splits.longest_prompt + turns * max(_completion_lengths(config).values())

    @property
    def sequence_bound(self) -> int:
        is_open = self.job.config.env or self.splits.curriculum
        return (self.policy.context_length or sys.maxsize) if is_open else self.longest_sequence

    def current_record(self, record: Record) -> Record:
        """The training record as it stands now, which a curriculum decides."""
        if not self.splits.curriculum:
            return record
        with exits_as_errors("dataset.curriculum"):
            return self.splits.curriculum.pose(record, self._may_train_on)

    def _may_train_on(self, record: Record) -> bool:
        config, length = self.job.config.dataset, len(self.encoder.for_record(record).encode(record["prompt"]))
        most = min(filter(None, [config.max_prompt_tokens, self.collector.room]), default=length)
        return (config.min_prompt_tokens or 0) <= length <= most and record["prompt"] not in self._held_out_prompts

    @cached_property
    def _held_out_prompts(self) -> list[Any]:
        return [record["prompt"] for record in self.splits.held_out]

    @property
    def downloads(self) -> list[Callable[[], str]]:
        models = [reward.function for reward in self.rewards.each if isinstance(reward.function, RewardModel)]
        return [source.fetch_weights for source in (self.policy.source, *(model.source for model in models))]

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.job.config.eval, self.collector, self.sampler, self.eval_sampling, self.rewards)

    def plan(self, model: PreTrainedModel, weights: str) -> list[tuple[str, str]]:
        kernel = own_attention_kernel(model.config)
        if self.sampler.speed.fast and kernel != "sdpa":
            kernel = f"sdpa on the fast path, else {kernel}"
        env = self.job.config.env
        measured = [name for name, reward in self.job.config.reward.items() if reward.normalize == "measured"]
        stops = ", ".join(map(repr, self.eval_sampling.stop_strings))
        stopping = f"; a reply stops at {stops}" if stops else ""
        turns = "turns" if env and env.max_turns > 1 else "turn"
        return [
            ("policy", f"{self.job.config.model.path} in {self.policy.precision.describe()}, {kernel}; {weights}"),
            ("data", self.splits.origin),
            ("", self.splits.describe()),
            ("", f"prompts go in {self.encoder.describe()}{stopping}"),
            *([("env", f"{env.target}, for at most {env.max_turns} {turns}")] if env else []),
            *(
                ("reward", each.describe() + (_AS_MEASURED if each.name in measured else ""))
                for each in self.rewards.each
            ),
            *(("warning", text) for text in self.warnings),
            *prompting_changes(self.job.config),
            *precision_changes(self.job.config, self.policy.precision.compute.itemsize),
        ]

    def load_whole(self) -> PreTrainedModel:
        model = self.policy.load_for_sampling()
        return model if self.job.config.model.quantization else model.to(self.job.device)

    def load_for_sampling(self) -> PreTrainedModel:
        """The whole policy on this rank's device, where nothing is trained. Says the plan."""
        model = self.load_whole()
        self.job.say(self.plan(model, "whole on every device"))
        if problem := self.sampler.fit(model, self.sequence_bound):
            self.job.note(f"the stock sampler is used: {problem}")
        return model

    def evaluate(self, model: Policy, state: TrainerState) -> Evaluation:
        """Called on every rank."""
        return self.evaluator.evaluate(model, self.splits.held_out, self.splits.held_out_ids, state)


def _check_answers(config: RunConfig, splits: Splits, rewards: Rewards) -> tuple[str, ...]:
    """Returns each reward's first warning."""
    checkers = [reward.function for reward in rewards.each if isinstance(reward.function, Accuracy)]
    if splits.curriculum and not checkers:
        raise UserError("dataset.curriculum follows the accuracy, which no reward measures. Add reward=accuracy.")
    warnings: dict[Accuracy, str] = {}
    for checker in checkers:
        checker.takes_any_answer = config.dataset.read_as_version == 1
        for record in itertools.chain(splits.train, splits.held_out):
            if warning := checker.check_row(record):
                warnings.setdefault(checker, warning)
            made_progress()
    return tuple(warnings.values())


def _check_paths(splits: Splits, rewards: Rewards) -> None:
    """A misspelt field inside a column would otherwise be None in every row."""
    for reward in rewards.each:
        for path in getattr(reward.function, "columns", ()):
            is_inside = column_of(path, splits.train.column_names) not in (None, path)
            records = itertools.chain(splits.train, splits.held_out)
            if is_inside and not any(_has_value(record, path) for record in records):
                raise UserError(f"reward.{reward.name} takes {path!r}, which no row has. Correct the path.")


def _has_value(record: Record, path: str) -> bool:
    made_progress()
    return value_at(record, path) is not None


def _check_episode_reward(config: RunConfig, collector: RolloutCollector, rewards: Rewards) -> None:
    pays = collector.pays
    names = [reward.name for reward in rewards.each if isinstance(reward.function, EpisodeReward)]
    if names and not pays:
        raise UserError(
            f"reward.{names[0]} needs an environment that pays, such as env=guess. Choose one, or another reward."
        )
    if pays and not names:
        raise UserError(
            f"What the environment pays is not among the rewards ({', '.join(config.reward)}). Set reward=env, or list "
            "it with the others; reward.env.weight=0 only logs it."
        )


def with_stops(sampling: Sampling, generation_kwargs: dict[str, Any]) -> Sampling:
    ends, stops = (_as_list(generation_kwargs.get(name)) for name in ("eos_token_id", "stop_strings"))
    return replace(sampling, end_ids=sampling.end_ids | set(ends), stop_strings=(*sampling.stop_strings, *stops))


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _completion_lengths(config: RunConfig) -> dict[str, int]:
    return {
        "trainer.max_completion_length": config.trainer.get("max_completion_length", 0),
        "eval.max_new_tokens": config.eval.max_new_tokens or 0,
    }


def _room_for_prompt(config: RunConfig, policy: PolicyLoader) -> int | None:
    if policy.context_length is None:
        return None
    setting, longest = max(_completion_lengths(config).items(), key=lambda item: item[1])
    if longest >= policy.context_length:
        raise UserError(f"{setting}={longest} leaves no room in the model's context of {policy.context_length} tokens.")
    return policy.context_length - longest
