"""`algo=eval`: score a model on the held-out prompts."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from transformers import TrainerState

from exp.algos.base import Job, Trial
from exp.algos.health import Health
from exp.algos.memory import estimate
from exp.algos.normalization import normalize_rewards
from exp.algos.ppo.arguments import PPOConfig
from exp.algos.rloo import RLOOConfig
from exp.algos.samples import show_sample
from exp.algos.task import SamplingAlgorithm, with_eval_length
from exp.config.schema import DeepSpeedConfig, RunConfig
from exp.config.trainer import TASK_FIELDS, checked_trainer
from exp.report.needs import Needs
from exp.runs.recorder import Recorder


@dataclass
class _AnyTraining(PPOConfig, RLOOConfig):
    UNUSED: ClassVar[dict[str, str | None]] = {}


class Evaluate(SamplingAlgorithm):
    name = "eval"

    def complete(self, config: RunConfig) -> RunConfig:
        hardware = config.hardware.model_copy(update={"deepspeed": DeepSpeedConfig()})  # ZeRO serves training only
        trainer = checked_trainer(config.trainer, _AnyTraining)  # an experiment brings its training settings along
        return with_eval_length(config.model_copy(update={"hardware": hardware, "trainer": trainer}))

    def run(self, job: Job) -> None:
        task = self.load_task(job)
        model = task.load_for_sampling()
        if unused := job.config.trainer.keys() - set(TASK_FIELDS):
            job.note(f"nothing is trained, so these are unused: {', '.join(f'trainer.{k}' for k in sorted(unused))}")
        normalize_rewards(task, model, Path(job.config.model.path.removesuffix("/final_model")))
        if job.is_main:
            job.folder.update_record("running", steps=None)  # whatever trainer.max_steps says
        evaluation = task.evaluate(model, TrainerState())
        cap = f"eval.max_new_tokens={job.config.eval.max_new_tokens}"
        Health(task.rewards, cap, 1, job.warn).observe(evaluation.rows)
        if job.is_main:
            with closing(Recorder(job.folder)) as recorder:
                evaluation.save(job.folder, "after", task.splits.fingerprint)
                recorder.metrics(0, evaluation.scalars())

    def rehearse(self, job: Job, trial: Trial) -> Needs:
        task = self.load_task(job)
        model = task.policy.load_start()
        job.say(task.plan(model, "whole on every device"))
        show_sample(task, trial)
        return replace(estimate(task, model), downloads=task.downloads)
