"""`algo=eval`: score a model on the held-out prompts."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from transformers import TrainerState

from exp.algos.base import SamplingAlgorithm, with_eval_sampling, with_work, without_deepspeed
from exp.algos.ppo.trainer import PPOConfig
from exp.algos.rloo import RLOOConfig
from exp.config.measures import objectives
from exp.config.parts import refuse_parts
from exp.config.scale import Sizes, describe_sampling
from exp.config.schema import SAMPLING_FIELDS, RunConfig
from exp.config.trainer import HEEDED_WITHOUT_TRAINING, checked_trainer
from exp.data.chat.prompting import Steering
from exp.data.overlap import trained_questions
from exp.data.splits import HoldOut
from exp.errors import UserError
from exp.job import Job, Trial
from exp.runs.compute import clock
from exp.runs.files import needing_room
from exp.runs.lineage import run_that_trained
from exp.runs.migration import trained_on_unlisted_rows
from exp.runs.recorder import Recorder
from exp.tasks.front import evaluate_front, front_size, sample_at, with_room_for_scores
from exp.tasks.normalization import normalize_rewards
from exp.tasks.scores import Evaluation
from exp.tasks.task import Task
from exp.training.estimates.facts import Facts
from exp.training.estimates.memory import estimate
from exp.training.estimates.needs import Needs
from exp.training.estimates.plan import describe_origins, describe_own_sampler, warn_of_short_replies
from exp.training.estimates.sizes import with_evaluation_size, with_reply_limit
from exp.training.estimates.trials import show_sample
from exp.training.health import check_replies


@dataclass
class _AnyTraining(PPOConfig, RLOOConfig):
    UNUSED: ClassVar[dict[str, str | None]] = {}


class Evaluate(SamplingAlgorithm):
    """It writes only the evaluation `after`. With a run as `model.path`, it leaves out the rows that the run trained
    on.
    """

    name = "eval"
    full_sizes = Sizes()
    takes_parts = True
    may_take_fewer_prompts = False  # to save time on a CPU

    def complete(self, config: RunConfig) -> RunConfig:
        trainer = checked_trainer(config.trainer, _AnyTraining)  # an experiment brings its training settings along
        return with_eval_sampling(without_deepspeed(config).model_copy(update={"trainer": trainer}))

    def hold_out(self, config: RunConfig) -> HoldOut:
        """All rows, less those that the model's run lists as trained on. Without a list, the usual split."""
        run = run_that_trained(config.model.path)
        if not (run and run.config_file.exists()):
            return "all"
        listed = len(trained_questions(config.model.path))
        return trained_on_unlisted_rows(config.dataset.model_dump(), listed, run.read_config_values) or "all"

    def with_fitted_sizes(self, config: RunConfig, facts: Facts) -> RunConfig:
        config = with_reply_limit(config, facts, "eval.max_new_tokens")
        return with_evaluation_size(config, facts, may_shorten=self.may_take_fewer_prompts)

    def run(self, job: Job) -> None:
        task, steering = self._steered_task(job)
        model = task.load_for_sampling()
        job.say(_describe_sizes(task))
        if unused := job.config.trainer.keys() - {*HEEDED_WITHOUT_TRAINING, *SAMPLING_FIELDS}:
            job.note(f"nothing is trained, so these are unused: {', '.join(f'trainer.{k}' for k in sorted(unused))}")
        run = run_that_trained(job.config.model.path)
        normalize_rewards(task, model, run.path if run else None)
        clock.enter("evaluating")
        if steering:
            record_evaluation(task, after=evaluate_front(task, partial(sample_at, task, model, steering=steering)))
        else:
            record_evaluation(task, after=task.evaluate(model, TrainerState()))

    def rehearse(self, job: Job, trial: Trial) -> Needs:
        task, steering = self._steered_task(job)
        model = task.policy.load_start()
        job.say([*task.plan(model), *_describe_sizes(task)])
        show_sample(task, trial)
        times = self.evaluations(job.config, bool(steering))
        return with_work(estimate(task, model), task, model, lambda tally: tally.evaluate(task, times))

    def evaluations(self, config: RunConfig, is_steered: bool) -> int:
        return front_size(config) if is_steered else 1

    def _steered_task(self, job: Job) -> tuple[Task, Steering | None]:
        task = self.load_task(job, hold_out=self.hold_out(job.config))
        if steering := Steering.read(task.policy.source.named.file):
            refuse_parts(job.config, "eval of a steered model")
        wanted = [(name, job.config.reward[name].weight > 0) for name in objectives(job.config)]
        if steering and wanted != [(name, scale.unit > 0) for name, scale in steering.scales.items()]:
            raise UserError(
                f"model.path is steered by the scores of {', '.join(steering.scales)}. "
                "List these rewards in this order, with weights of the same signs, and give any others weight 0."
            )
        return (with_room_for_scores(task, steering.levels) if steering else task), steering


def _describe_sizes(task: Task) -> list[tuple[str, str]]:
    limit = task.eval_sampling.max_new_tokens
    return [
        ("replies", f"at most {limit} tokens; {describe_sampling(task.job.config.eval)}"),
        ("sampler", describe_own_sampler(task)),
        *describe_origins(task.job.config),
        *warn_of_short_replies(task, "eval.max_new_tokens", limit),
    ]


def record_evaluation(task: Task, **moments: Evaluation) -> None:
    job, after = task.job, moments["after"]
    check_replies(task, after)
    if job.is_main:
        with (
            needing_room(f"The evaluation in {job.folder}"),
            closing(Recorder(job.folder, 0, job.warn, job.config.tracker)) as recorder,
        ):
            job.folder.update_record("running", steps=None)  # whatever trainer.max_steps says
            for label, evaluation in moments.items():
                evaluation.save(job.folder, label, task.splits.fingerprint)
            recorder.metrics(0, after.scalars())
