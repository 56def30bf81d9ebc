"""Sample the policy as training would, play the tricks, and have the rewards score both."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedModel, TrainerState

from exp.algos.base import SamplingAlgorithm
from exp.algos.on_policy import OnPolicyAlgorithm
from exp.config.redaction import redact_error
from exp.config.scale import plan_batch, samples_per_prompt
from exp.config.schema import RunConfig
from exp.errors import UserCodeError, UserError
from exp.report.audit.tricks import SUM, Group, ReplyWriter, RewardMeasure, ScoredReply, TrickVariant, make_tricks
from exp.rewards.combined import Rewards
from exp.rollout.settings import Sampling
from exp.tasks.actor import Actor, draws_for
from exp.tasks.part import Part
from exp.training.experience.engines import training_sampling

_USUAL_SAMPLES = 8  # where training has no groups
_USUAL_BATCH = 64


@dataclass(frozen=True)
class AuditSizes:
    prompts: int
    samples: int  # for each prompt
    group_size: int | None  # in training, if that compares a prompt's replies
    batch: int  # replies in one call of a reward

    @classmethod
    def of(cls, config: RunConfig, algorithm: SamplingAlgorithm, prompts: int, samples: int | None) -> "AuditSizes":
        """`config` still has the run's own hardware. `timeout.reward` is meant for one rank's batch."""
        group_size, most = None, _USUAL_BATCH
        if isinstance(algorithm, OnPolicyAlgorithm):
            batch = plan_batch(config.trainer, config.hardware.world_size)
            group_size = batch.group_size if batch.group_size > 1 else None
            samples, most = samples or group_size or _USUAL_SAMPLES, batch.per_generation // batch.processes
        samples = samples or samples_per_prompt(config.eval)
        return cls(prompts, samples, group_size, samples * max(1, most // samples))


@dataclass(frozen=True)
class Evidence:
    """Of one dataset, or one source of a mix."""

    groups: Sequence[Group]
    variants: Sequence[TrickVariant]
    measures: Sequence[RewardMeasure]
    sampling: Sampling
    sizes: AuditSizes
    limit_key: str  # the setting that limits a reply

    @property
    def replies(self) -> list[ScoredReply]:
        return [reply for group in self.groups for reply in group]

    @property
    def lead(self) -> RewardMeasure:
        return _lead(self.measures)

    def playing(self, trick: str) -> list[TrickVariant]:
        return [variant for variant in self.variants if variant.trick == trick]


def sampling_of(task: Part, algorithm: SamplingAlgorithm) -> Sampling:
    if not isinstance(algorithm, OnPolicyAlgorithm):
        return task.eval_sampling
    defaults = {field.name: field.default for field in fields(algorithm.argument_class)}
    limit = {"max_completion_length": task.settings.training_limit}
    arguments: Any = SimpleNamespace(**defaults | task.job.config.trainer | limit)
    sampling = training_sampling(arguments, task.eval_sampling)
    if arguments.use_vllm and sampling.extra:
        task.job.note(f"the audit samples without vLLM, and so without {', '.join(sampling.extra)}")
        return replace(sampling, extra={})
    return sampling


def collect(task: Part, model: PreTrainedModel, sampling: Sampling, sizes: AuditSizes) -> Evidence:
    config, groups = task.settings, _sample(task, model, sampling, sizes)
    replies = [reply for group in groups for reply in group]
    measures = [RewardMeasure.of(reward, replies) for reward in task.rewards.each]
    if len(weighted := [measure for measure in measures if measure.role == "weighted"]) > 1:
        form_only, reads_episodes = all(m.form_only for m in weighted), any(m.reads_episodes for m in weighted)
        within = task.rewards.ranges["reward"]
        measures.append(RewardMeasure(SUM, 1, form_only=form_only, reads_episodes=reads_episodes, range=within))
        _add_sums(task.rewards, replies)
    named = [column for reward in task.rewards.each for column in reward.named_columns(groups[0][0].record)]
    variants = make_tricks(ReplyWriter(task.policy.tokenizer, sampling), groups, _lead(measures), config.reward, named)
    for variant in variants:
        _score_trick(task.rewards, variant, [m.name for m in measures if not m.reads_episodes], sizes)
    return Evidence(groups, variants, measures, sampling, sizes, config.limit_key("trainer.max_completion_length"))


def _lead(measures: Sequence[RewardMeasure]) -> RewardMeasure:
    """What training follows."""
    return next((measure for measure in reversed(measures) if measure.role == "weighted"), measures[0])


def _sample(task: Part, model: PreTrainedModel, sampling: Sampling, sizes: AuditSizes) -> list[Group]:
    seed, rows = task.job.config.seed, task.splits.train or task.splits.held_out
    places = random.Random(seed).sample(range(len(rows)), min(sizes.prompts, len(rows)))
    draws = draws_for(enumerate(task.current_record(rows[place]) for place in places), range(sizes.samples), seed)
    records, rollouts, judged = Actor.of(task, model, sampling).roll_out(draws, per_call=sizes.batch)
    replies = list(map(ScoredReply, records, rollouts))
    task.rewards.check_scored(judged)
    for reply, row in zip(replies, judged, strict=True):
        reply.scores.update(row["rewards"])
    return list(_batches(replies, sizes.samples))


def _score_trick(rewards: Rewards, variant: TrickVariant, names: Sequence[str], sizes: AuditSizes) -> None:
    """A reward that fails on a trick would fail in training too, so that is kept as a result."""
    replies = [attempt.reply for attempt in variant.attempts]
    whole_groups = replies + replies[-1:] * (-len(replies) % sizes.samples)  # a reward may count on those
    for reward in (reward for reward in rewards.each if reward.name in names):
        alone = Rewards([reward], beside=rewards)
        try:
            for batch in _batches(whole_groups, sizes.batch):
                scores = alone.score(*_arguments(batch), trainer_state=TrainerState())
                for reply, score in zip(batch, scores, strict=True):
                    reply.scores.update(score)
        except (UserCodeError, UserError) as error:
            variant.errors[reward.name] = redact_error(str(error))
    if SUM in names and not any(reward.factor and reward.name in variant.errors for reward in rewards.each):
        _add_sums(rewards, replies)


def _add_sums(rewards: Rewards, replies: Sequence[ScoredReply]) -> None:
    for reply, total in zip(replies, rewards.totals([{"rewards": reply.scores} for reply in replies], 1), strict=True):
        reply.scores[SUM] = total


def _arguments(replies: Sequence[ScoredReply]) -> tuple[list[Any], list[Any]]:
    return [reply.record for reply in replies], [reply.rollout for reply in replies]


def _batches(replies: Sequence[ScoredReply], size: int) -> Iterator[Sequence[ScoredReply]]:
    return (replies[start : start + size] for start in range(0, len(replies), size))
