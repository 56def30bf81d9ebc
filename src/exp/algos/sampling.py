"""The base of every algorithm that samples from the policy."""

import torch
from pydantic import PositiveInt

from exp.algos.base import Algorithm
from exp.config.parts import has_parts
from exp.config.scale import FULL_COMPLETION_LENGTH
from exp.config.schema import RunConfig
from exp.evaluation.loading import load_with_parts
from exp.evaluation.task import DEFAULT_COMPLETION_LENGTH, Task
from exp.job import Job
from exp.rollout.sampler import Speed


def with_eval_length(config: RunConfig) -> RunConfig:
    """Unless told otherwise, evaluate replies as long as those that are trained on."""
    usual = FULL_COMPLETION_LENGTH if config.scale == "full" else DEFAULT_COMPLETION_LENGTH
    length = config.eval.max_new_tokens or config.trainer.get("max_completion_length", usual)
    return config.model_copy(update={"eval": config.eval.model_copy(update={"max_new_tokens": length})})


class SamplingAlgorithm(Algorithm):
    def __init__(
        self, fast: bool = True, max_rows: PositiveInt | None = None, token_budget: PositiveInt | None = None
    ) -> None:
        self._speed_settings = fast, max_rows, token_budget

    def load_task(self, job: Job, fewest_training_prompts: int = 0, hold_out: bool = True) -> "Task":
        speed = Speed.on(torch.device(job.config.hardware.device), *self._speed_settings)
        if has_parts(job.config):
            return load_with_parts(job, speed, fewest_training_prompts)
        return Task.load(job, speed, fewest_training_prompts, hold_out)
