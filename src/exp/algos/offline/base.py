"""What SFT, DPO and reward modelling have in common, from checking their settings to evaluating."""

import itertools
import math
import statistics
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import PreTrainedModel, TrainerState
from trl import GRPOConfig

from exp.algos.base import Algorithm, survey_prompts, with_eval_sampling
from exp.algos.offline.replies import ReplyTokenizer
from exp.algos.offline.trainers import OfflineTrainer
from exp.config.open_settings import AUTO
from exp.config.scale import Sizes
from exp.config.schema import RunConfig
from exp.config.trainer import TASK_FIELDS, checked_trainer
from exp.data.chat.encoding import PromptEncoder
from exp.data.chat.prompting import Prompting
from exp.data.overlap import trained_questions
from exp.data.prepare import Tokenize
from exp.data.reading import load_encoder
from exp.data.rows import Kind, Record
from exp.data.splits import Splits, load_splits
from exp.data.store import read_column
from exp.errors import UserError
from exp.job import Job, Trial
from exp.models.policy import PolicyLoader
from exp.models.tokenizer import declared_end_ids
from exp.rewards.ranges import SHARE, range_in
from exp.rollout.sampler import Speed
from exp.runs.lineage import precision_changes
from exp.tasks.intervals import Domain, Summary, estimate, mean_by_prompt
from exp.tasks.loading import load_task
from exp.tasks.normalization import normalize_rewards
from exp.tasks.scores import Evaluation
from exp.tasks.task import Task
from exp.training.arguments import training_arguments, try_arguments
from exp.training.divergence import diverged
from exp.training.estimates.facts import Facts, parameters_of, shared_system_message
from exp.training.estimates.memory import disk_needs
from exp.training.estimates.needs import Needs
from exp.training.estimates.plan import (
    RunLength,
    batch_factors,
    describe_batch,
    describe_evaluated,
    describe_origins,
    describe_training,
    warn_of_long_rows,
)
from exp.training.estimates.sizes import with_evaluation_size, with_given_steps, with_reply_limit
from exp.training.estimates.trials import check_same_data, show_sample, try_trainer
from exp.training.estimates.work import Tally, count_work, evaluations_in
from exp.training.health import check_replies
from exp.training.loop import train
from exp.training.preparation import describe_trainable, describe_weights, load_trainable, teach_end
from exp.training.stage import Stage

_EARLIER_LENGTHS = {"quick": 1024, "full": 2048}  # by scale, at which earlier releases cut a row
_SHORTEST_PACK = 1024  # tokens

FULL_FIELDS = {"per_device_train_batch_size": 4, "save_steps": 0}
# Fields of TRL's classes that only its own preparation of the data reads.
TRL_DATA_FIELDS: dict[str, str | None] = {
    "chat_template_path": "dataset.template",
    "eos_token": "model.special_tokens.eos_token",
    "pad_token": "model.special_tokens.pad_token",
    **dict.fromkeys(("dataset_num_proc", "dataset_text_field", "dataset_kwargs", "truncation_mode", "shuffle_dataset")),
}


@dataclass(frozen=True)
class Parts:
    """What is loaded before the model."""

    job: Job
    loader: PolicyLoader
    encoder: PromptEncoder
    tokenize: Tokenize
    splits: Splits
    task: Task | None = None  # where rewards score the model's own replies

    @cached_property
    def row_lengths(self) -> list[int]:
        return read_column(self.splits.train, "length")

    @property
    def max_length(self) -> int:
        """The `max_length` that TRL gets, and up to which it packs rows."""
        config, limit = self.job.config, self.tokenize.max_length
        is_fixed = config.trainer.get("max_length") or config.dataset.rules.cuts_replies
        return limit if is_fixed else min(limit, max(_SHORTEST_PACK, *self.row_lengths))

    def teach_ends(self, model: PreTrainedModel) -> None:
        """Make the saved model stop at the tokens that ended its replies in training."""
        ends = {*self.encoder.end_ids, *declared_end_ids(self.loader.source)}
        model.generation_config.eos_token_id = sorted(ends)


class OfflineAlgorithm(Algorithm):
    argument_class: ClassVar[type]
    kind: ClassVar[Kind]
    learning_rates: tuple[float, float]  # with LoRA, and without
    title: ClassVar[str]
    needs_reward = False
    has_reference = False

    @abstractmethod
    def tokenizer_of_records(self, encoder: PromptEncoder, max_length: int) -> Tokenize: ...

    @abstractmethod
    def build_trainer(self, parts: Parts, model: PreTrainedModel, arguments: Any) -> OfflineTrainer: ...

    @abstractmethod
    def judge(self, record: Record, measures: dict[str, float]) -> tuple[float, dict[str, float]]:
        """A held-out record's headline figure, of which more is better, and its metrics."""

    @property
    def quick_sizes(self) -> Sizes:  # type: ignore[override]
        return Sizes(self.learning_rates, trainer={"per_device_train_batch_size": 8, "save_steps": 100})

    def survey(self, job: Job) -> Facts:
        prompts = survey_prompts(job) if job.config.reward else None
        parts = self._load_parts(job.with_config(reward={}))
        # The given replies were written without a request to mark their answers.
        scored = {key: replace(part, needs_a_mark=False) for key, part in prompts.parts.items()} if prompts else {}
        system = shared_system_message(parts.splits.train) if isinstance(parts.tokenize, ReplyTokenizer) else None
        return Facts(parameters_of(parts.loader), scored, parts.row_lengths, system)

    def with_fitted_sizes(self, config: RunConfig, facts: Facts) -> RunConfig:
        if config.reward:
            config = with_evaluation_size(with_reply_limit(config, facts), facts, may_shorten=True)
        if config.scale != AUTO or not self.full_sizes:
            return config
        return with_given_steps(config, facts, self.quick_sizes, self.full_sizes)

    def new_loader(self, job: Job) -> PolicyLoader:
        return PolicyLoader(job.config.model, job.config.hardware, job.device)

    def describe_objective(self, config: RunConfig) -> list[tuple[str, str]]:
        return []

    def describe_use(self, parts: Parts, model_folder: Path) -> None:
        Prompting(parts.splits.frame, parts.splits.stop_strings).save(model_folder, parts.job.config.dataset)

    def complete(self, config: RunConfig) -> RunConfig:
        if config.env:
            raise UserError(f"algo={self.name} learns from given replies, and plays in no environment. Set env=none.")
        if config.preference is not None:
            raise UserError(f"algo={self.name} is not trained on rewards. Remove preference.")
        given = {name: value for name, value in config.trainer.items() if name not in TASK_FIELDS}
        kept = TASK_FIELDS if config.reward else ["chat_template_kwargs"]
        for_sampling = checked_trainer({k: v for k, v in config.trainer.items() if k in kept}, GRPOConfig)
        trainer = checked_trainer(given, self.argument_class)
        if trainer.get("max_steps") == 0:
            raise UserError("trainer.max_steps=0 trains nothing. Raise it.")
        defaults = {
            **({} if "max_steps" in trainer else {"num_train_epochs": 1.0}),
            # TRL pads to 128 tokens, which suits only a GPU's kernels.
            **({"pad_to_multiple_of": None} if config.hardware.device == "cpu" else {}),
        }
        config = config.model_copy(update={"trainer": {**defaults, **trainer, **for_sampling}})
        return with_eval_sampling(config) if config.reward else config

    def run(self, job: Job) -> None:
        parts = self._load_parts(job)
        # Under ZeRO-3, only a model that loads after the arguments are made loads in shards.
        bare, precision = _without_task_fields(job), parts.loader.precision
        arguments: Any = training_arguments(self.argument_class, bare, precision, max_length=parts.max_length)
        model = self._load_model(parts)
        trainer = self.build_trainer(parts, model, arguments)
        splits = replace(parts.splits, fingerprint=parts.task.splits.fingerprint) if parts.task else parts.splits
        train(_OfflineStage(job, trainer, parts.loader, splits, self, parts), self.title)

    def rehearse(self, job: Job, trial: Trial) -> Needs:
        bare = _without_task_fields(job)
        try_arguments(self.argument_class, bare.config)
        parts = self._load_parts(job)
        check_same_data(job.config, parts.splits)
        model = self._load_model(parts)
        downloads = parts.task.downloads if parts.task else [parts.loader.source.fetch_weights]
        needs = disk_needs(job.config, model, parts.loader.precision.weights, downloads)
        few = replace(parts, splits=replace(parts.splits, train=parts.splits.train.select([0])))  # TRL would pack all
        try_trainer(bare, self.argument_class, partial(self.build_trainer, few, model), max_length=parts.max_length)
        for number, sequence in enumerate(parts.splits.first_row(), 1):
            title = "sample" if number == 1 else f"sequence {number}"
            job.say(zip(itertools.chain([title], itertools.repeat("")), parts.tokenize.show(sequence), strict=False))
        if parts.task:
            show_sample(parts.task, trial)
        work = count_work(job.config, model, parts.loader.precision.compute, partial(self._count, parts))
        return replace(needs, work=work)

    def _count(self, parts: Parts, tally: Tally) -> None:
        config, lengths, factors = parts.job.config, parts.row_lengths, batch_factors(parts.job.config)
        run, at_once = RunLength.offline(config, len(lengths)), factors[0]
        rows, length = min(run.steps * math.prod(factors), run.epochs * len(lengths)), statistics.fmean(lengths)
        if not config.trainer.get("packing"):  # the longest of n rows lies at about the quantile n / (n + 1)
            length = max(length, tally.end * sorted(lengths)[len(lengths) * at_once // (at_once + 1)])
        elif config.trainer.get("max_steps", -1) > 0:
            length = parts.max_length
        sequences, evaluations = 2 if self.kind == "pair" else 1, evaluations_in(config, run.steps)
        sweeps = tally.policy.sweeps + self.has_reference
        tally.pass_rows("updating", sequences * rows, length, sequences * at_once, sweeps)
        held_out = sequences * len(parts.splits.held_out) * evaluations
        tally.pass_rows("evaluating", held_out, length, sequences * at_once, 1 + self.has_reference)
        if parts.task:
            tally.evaluate(parts.task, evaluations)

    def _load_parts(self, job: Job) -> Parts:
        config, loader = job.config, self.new_loader(job)
        encoder = load_encoder(loader.tokenizer, config.dataset, config.trainer.get("chat_template_kwargs"))
        asked, context = config.trainer.get("max_length", -1), loader.context_length or 2**31
        if asked and asked > context:
            raise UserError(f"trainer.max_length={asked}, but the model's context has {context} tokens. Lower it.")
        usual = min(_EARLIER_LENGTHS[config.scale], context) if config.dataset.rules.cuts_replies else context
        tokenize = self.tokenizer_of_records(encoder, usual if asked == -1 else asked or context)
        task = (
            load_task(job, Speed.on(torch.device(config.hardware.device), True, None, None)) if config.reward else None
        )
        hold_out, trained = task.splits if task else True, trained_questions(config.model.path)
        splits = load_splits(
            config.dataset, encoder, None, self.kind, tokenize=tokenize, hold_out=hold_out, trained=trained
        )
        if not splits.train:
            raise UserError(f"The dataset has {splits.describe()}. Add rows, or lower dataset.eval_size.")
        return Parts(job, loader, encoder, tokenize, splits, task)

    def _load_model(self, parts: Parts) -> PreTrainedModel:
        job, config, loader, splits = parts.job, parts.job.config, parts.loader, parts.splits
        warnings = teach_end(loader, parts.encoder) if isinstance(parts.tokenize, ReplyTokenizer) else []
        model, cut = load_trainable(job, loader), sum(read_column(splits.train, "was_cut"))
        rewards = parts.task.rewards.each if parts.task else []
        plan = [
            ("model", f"{config.model.path} in {loader.precision.describe()}; {describe_weights(loader, model)}"),
            *describe_trainable(loader, model),
            ("data", splits.origin),
            ("", splits.describe() + (f"; {cut} are cut to {parts.tokenize.max_length} tokens" if cut else "")),
            ("", parts.tokenize.describe()),
            ("batch", describe_batch(config)),
            *(("reward", f"{reward.describe()}; only measured") for reward in rewards),
            *self._describe_sizes(parts),
            *self.describe_objective(config),
            *precision_changes(config, loader.precision.compute.itemsize),
        ]
        job.say([*plan, *warnings])
        return model

    def _describe_sizes(self, parts: Parts) -> list[tuple[str, str]]:
        config, length = parts.job.config, RunLength.offline(parts.job.config, len(parts.splits.train))
        packing = " before packing, which puts several rows in one" if config.trainer.get("packing") else ""
        evaluated = describe_evaluated(parts.task) if parts.task else f"{len(parts.splits.held_out)} rows"
        return [
            ("length", f"{length.describe()}{packing}; the longest row has {max(parts.row_lengths)} tokens"),
            *describe_training(config, length.steps, evaluated),
            *describe_origins(config),
            *warn_of_long_rows(parts.splits, parts.loader.context_length),
        ]


def _without_task_fields(job: Job) -> Job:
    """TRL's classes lack the `trainer.*` fields that say how replies are prompted and sampled."""
    return job.with_config(trainer={k: v for k, v in job.config.trainer.items() if k not in TASK_FIELDS})


@dataclass
class _OfflineStage(Stage):
    algorithm: OfflineAlgorithm
    parts: Parts

    def begin(self, resumed: bool) -> None:
        if task := self.parts.task:
            with self.trainer.whole_policy() as policy:
                task.check_fast_path(policy)
                normalize_rewards(task, policy, self.job.folder.path if resumed else None)

    def evaluate(self, state: TrainerState) -> Evaluation:
        """With rewards, sampled replies are scored as for GRPO, and the loss on given ones is among the metrics."""
        if not (task := self.parts.task):
            return self._evaluate_given_replies(state)
        with self.trainer.whole_policy() as policy:
            evaluation = task.evaluate(policy, state)
        given = self._evaluate_given_replies(state).metrics if len(self.splits.held_out) else {}
        return replace(evaluation, metrics=evaluation.metrics | given)

    def _evaluate_given_replies(self, state: TrainerState) -> Evaluation:
        held_out, rows = self.splits.held_out, []
        for number, record, measures in zip(
            self.splits.held_out_ids, held_out, self.trainer.measure_all(held_out, self.job.console), strict=True
        ):
            headline, metrics = self.algorithm.judge(record, measures)
            texts = {name: record[name] for name in ("prompt", "completion", "chosen", "rejected") if name in record}
            rows.append({"prompt_id": number, **texts, "reward": headline, "scores": measures, "metrics": metrics})
        if state.global_step and not any(math.isfinite(sum(row["scores"].values())) for row in rows):
            raise diverged(self.job.folder, "every held-out score", state.global_step)
        ranges = {"reward": SHARE, "accuracy*": SHARE} if "accuracy" in rows[0]["metrics"] else {}

        def summary(name: str, values: list[float]) -> Summary:
            """Several comparisons of one prompt are not independent, so they count once."""
            scores = mean_by_prompt(zip((str(row["prompt"]) for row in rows), values, strict=True))
            return estimate([scores], domain=Domain(range_in(ranges, name)))

        each = {name: summary(name, [row["metrics"][name] for row in rows]) for name in rows[0]["metrics"]}
        return Evaluation(rows, summary("reward", [row["reward"] for row in rows]), {}, each, ranges=ranges)

    def conclude(self, step: int, evaluation: Evaluation) -> None:
        if self.parts.task:
            check_replies(self.parts.task, evaluation)

    def describe_use(self, model_folder: Path) -> None:
        self.algorithm.describe_use(self.parts, model_folder)
