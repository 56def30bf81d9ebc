"""`algo=eval`: score a model on the held-out prompts."""

from contextlib import closing

from pydantic import PositiveInt
from transformers import TrainerState

from exp.algos.base import Algorithm, Job
from exp.algos.task import Task, with_eval_length
from exp.config.schema import DeepSpeedConfig, RunConfig
from exp.runs.recorder import Recorder


class Evaluate(Algorithm):
    name = "eval"

    def __init__(self, max_rows: PositiveInt = 64) -> None:
        self.max_rows = max_rows

    def complete(self, config: RunConfig) -> RunConfig:
        hardware = config.hardware.model_copy(update={"deepspeed": DeepSpeedConfig()})  # ZeRO serves training only
        return with_eval_length(config).model_copy(update={"hardware": hardware})

    def run(self, job: Job) -> None:
        task = Task.load(job, self.max_rows)
        model = task.policy.load_start()
        if not job.config.model.quantization:
            model.to(job.device)
        job.say(task.plan(model, "whole on every device"))
        if unused := job.config.trainer.keys() - {"max_completion_length", "chat_template_kwargs", "generation_kwargs"}:
            job.note(f"nothing is trained, so these are unused: {', '.join(f'trainer.{k}' for k in sorted(unused))}")
        if not job.is_main:
            task.evaluate(model, TrainerState(), "after")
            return
        with closing(Recorder(job.folder)) as recorder:
            recorder.metrics(0, task.evaluate(model, TrainerState(), "after").scalars())
