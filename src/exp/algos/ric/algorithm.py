"""Check the settings, and put the data, the model and the trainer together."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from transformers import PreTrainedModel

from exp.algos.base import SamplingAlgorithm, with_work
from exp.algos.offline.sft import SFTConfig
from exp.algos.offline.trainers import ScheduledSFTTrainer
from exp.algos.ric.labelling import Labeller, round_sampling
from exp.algos.ric.stage import RicStage, Settings
from exp.config.measures import objectives, several_objectives
from exp.config.scale import FULL_COMPLETION_LENGTH, QUICK_COMPLETION_LENGTH, Sizes
from exp.config.schema import RunConfig
from exp.config.trainer import checked_trainer
from exp.data.chat.prompting import Scale, Steering
from exp.data.splits import load_splits
from exp.errors import UserError
from exp.job import Job, Trial
from exp.models.policy import describe_parameters
from exp.rewards.combined import prompt_readers
from exp.tasks.front import asking_for, front_size, with_room_for_scores
from exp.tasks.part import Line
from exp.tasks.task import Task
from exp.tasks.task_checks import check_rows
from exp.training.arguments import training_arguments, try_arguments
from exp.training.estimates.memory import disk_needs
from exp.training.estimates.needs import Needs
from exp.training.estimates.plan import (
    RunLength,
    batch_factors,
    describe_batch,
    describe_own_sampler,
    describe_sampling_run,
)
from exp.training.estimates.trials import check_same_data, show_sample, try_trainer
from exp.training.estimates.work import Tally, evaluations_in
from exp.training.loop import train
from exp.training.preparation import describe_trainable, load_trainable, teach_end

_REPLIES = {"pair": ("chosen", "rejected"), "demonstration": ("completion",)}


@dataclass
class RicConfig(SFTConfig):
    UNUSED: ClassVar[dict[str, str | None]] = {
        **SFTConfig.UNUSED,
        **dict.fromkeys(("packing", "packing_strategy", "padding_free", "train_sampling_strategy")),
        "max_length": "dataset.max_prompt_tokens and trainer.max_completion_length",
        "num_train_epochs": "algo.offline_steps",
    }
    max_completion_length: int = QUICK_COMPLETION_LENGTH
    generation_kwargs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


@dataclass
class RewardsInContext(Settings, SamplingAlgorithm):
    """The model learns to write a reply that has the scores named in its prompt (Yang et al., 2024).

    It is first fine-tuned on the dataset's replies, with their standardized scores at the end of the prompt. Each round
    then asks for scores on the Pareto front, labels the replies with the scores that they really got, and learns the
    best of them. In use, a preference `w` asks for `low + f(w) * (high - low)`. The stages' lengths can't change on a
    resume.
    """

    name = "ric"
    quick_sizes = Sizes(
        (2e-4, 2e-5),
        trainer={"max_completion_length": QUICK_COMPLETION_LENGTH, "per_device_train_batch_size": 8, "save_steps": 100},
    )
    full_sizes = Sizes(
        (1e-4, 1e-5),
        batch=64,
        eval_every=500,
        trainer={
            "max_completion_length": FULL_COMPLETION_LENGTH,
            "per_device_train_batch_size": 4,
            "warmup_steps": 50,
            "save_steps": 0,
        },
        algo={"offline_steps": 2500, "round_samples": 20000, "round_steps": 500},
    )

    def complete(self, config: RunConfig) -> RunConfig:
        several_objectives(config, "algo=ric")
        self.check_levels(objectives(config))
        trainer = checked_trainer(config.trainer, RicConfig)
        if trainer.get("max_steps", self.steps) != self.steps:
            raise UserError("trainer.max_steps follows from algo.offline_steps, .rounds and .round_steps. Set those.")
        length = trainer["max_completion_length"]
        if config.eval.max_new_tokens not in (None, length):
            raise UserError("algo=ric asks for the scores of replies of one length. Remove eval.max_new_tokens.")
        defaults = {
            "max_steps": self.steps,
            **({"pad_to_multiple_of": None} if config.hardware.device == "cpu" else {}),
        }
        evaluation = config.eval.model_copy(update={"max_new_tokens": length})
        return config.model_copy(update={"trainer": defaults | trainer, "eval": evaluation})

    def run(self, job: Job) -> None:
        labeller = self._labeller(job)
        policy = labeller.task.policy
        # Under ZeRO-3, only a model that loads after the arguments are made loads in shards.
        arguments = training_arguments(RicConfig, job, policy.precision, max_length=None)
        trainer = ScheduledSFTTrainer(self._model(labeller), arguments, policy.tokenizer)
        train(RicStage(trainer, labeller, self), "Rewards-in-Context")

    def rehearse(self, job: Job, trial: Trial) -> Needs:
        try_arguments(RicConfig, job.config)
        labeller = self._labeller(job)
        task, names = labeller.task, objectives(job.config)
        check_same_data(job.config, task.splits)
        model, tokenizer = self._model(labeller), task.policy.tokenizer
        needs = disk_needs(job.config, model, task.policy.precision.weights, task.downloads)
        try_trainer(job, RicConfig, lambda given: ScheduledSFTTrainer(model, given, tokenizer), max_length=None)
        steering = Steering(dict.fromkeys(names, Scale(0, 1, -1, 1)), levels=self.levels or {})
        show_sample(asking_for(task, steering, [1.0] * len(names)), trial)
        return with_work(needs, task, model, lambda tally: self._count(tally, task))

    def _count(self, tally: Tally, task: Task) -> None:
        config, part, limit = task.job.config, task.dataset, task.eval_sampling.max_new_tokens
        given = tally.replies(part, len(part.splits.train), len(_REPLIES[self.replies]), limit)
        sampled, factors = tally.replies(part, self.round_samples, 1, limit), batch_factors(config)
        tally.sample("sampling", part, sampled, self.rounds)
        tally.reward("rewards", part, given)
        tally.reward("rewards", part, sampled, self.rounds)
        tally.pass_rows("updating", self.steps * math.prod(factors), given.length, factors[0], tally.policy.sweeps)
        tally.evaluate(task, evaluations_in(config, self.steps) - 1 + front_size(config))

    def _labeller(self, job: Job) -> Labeller:
        """The held-out prompts are those of any other algorithm on this dataset."""
        task = self.load_task(job)
        config, prompts = job.config, task.splits
        readers = prompt_readers(config.reward, config.dataset.bounds_length)
        given = load_splits(
            config.dataset, task.dataset.encoder, task.dataset.collector.room, self.replies, readers, hold_out=prompts
        )
        given = check_rows(config.dataset, given, task.rewards)[0] if config.dataset.skip_bad_rows else given
        splits = replace(
            prompts,
            **{name: getattr(given, name) for name in ("kind", "train", "left_out", "whole_fingerprint")},
            longest_prompt=max(prompts.longest_prompt, given.longest_prompt),
        )
        task = with_room_for_scores(task.with_dataset(splits=splits), self.levels)
        return Labeller(task, prompts, _REPLIES[self.replies], given.held_out)

    def _model(self, labeller: Labeller) -> PreTrainedModel:
        task = labeller.task
        warnings = teach_end(task.policy, task.dataset.encoder)
        model = load_trainable(task.job, task.policy)
        model.generation_config.eos_token_id = sorted(task.eval_sampling.end_ids)
        rounds = (
            f", then {self.rounds} x ({self.round_samples} samples and {self.round_steps} steps)" if self.rounds else ""
        )
        task.job.say(task.plan(model, describe_parameters(model), describe_trainable(task.policy, model)))
        task.job.say([("stages", f"{self.offline_steps} steps on the dataset's replies{rounds}")])
        task.job.say([*self._describe_sizes(task), *warnings])
        return model

    def _describe_sizes(self, task: Task) -> list[Line]:
        per_step, replies = math.prod(batch_factors(task.job.config)), len(task.splits.train)
        offline = RunLength(self.offline_steps, self.offline_steps * per_step / replies / len(_REPLIES[self.replies]))
        return [
            ("batch", describe_batch(task.job.config)),
            ("length", f"{self.steps} steps in all; on the dataset's replies {offline.describe()}"),
            *describe_sampling_run(task, describe_own_sampler(task), round_sampling(task), self.steps),
            ("loss", f"{task.job.config.trainer.get('loss_type', RicConfig.loss_type)}, on the replies' tokens"),
        ]
