"""What an algorithm must provide, and the base of those that sample from the policy."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import torch
from pydantic import PositiveInt
from torch import nn

from exp.config.flat import value_of
from exp.config.open_settings import filled
from exp.config.scale import FULL_COMPLETION_LENGTH, QUICK_COMPLETION_LENGTH, Sizes
from exp.config.schema import SAMPLING_FIELDS, TOOLS, DeepSpeedConfig, RunConfig
from exp.data.splits import HoldOut
from exp.job import Job, Trial
from exp.rollout.sampler import Speed
from exp.tasks.loading import load_task, read_task
from exp.tasks.task import Task
from exp.training.estimates.facts import Facts, facts_of, parameters_of, shared_system_message
from exp.training.estimates.memory import rough_need
from exp.training.estimates.needs import Needs
from exp.training.estimates.sizes import with_evaluation_size, with_reply_limit
from exp.training.estimates.work import Tally, count_work


class Algorithm(ABC):
    """The constructor's parameters are the `algo.*` settings."""

    name = "run"  # ends the folder's name, unless the user gives one
    quick_sizes = Sizes()  # for a laptop; these are filled in before `complete`
    full_sizes: Sizes | None = None  # for real work
    takes_parts = False  # whether it works with dataset=mix, eval.sets, bounds and eval.measure
    takes_samplers = False  # whether it works with hardware.samplers
    needs_reward = True  # or else it works with reward=none

    def survey(self, job: Job) -> Facts | None:
        """Read the data and the model, before the run exists. The job's device is `meta`."""
        return None

    def with_fitted_sizes(self, config: RunConfig, facts: Facts) -> RunConfig:
        """Fill in those open sizes that follow from the `survey`."""
        return config

    @abstractmethod
    def complete(self, config: RunConfig) -> RunConfig:
        """Check `config.trainer` and fill in defaults that depend on other settings. Loads nothing."""

    @abstractmethod
    def run(self, job: Job) -> None:
        """Do the work. Called on every rank."""

    def rehearse(self, job: Job, trial: Trial) -> Needs:
        """Check what can be checked without training, and say the plan. On the job's `meta` device no weights load."""
        return Needs()

    def least_memory(self, job: Job, facts: Facts) -> float:
        """Bytes on each device, by which `hardware/deepspeed=auto` chooses a stage. The job's device is `meta`."""
        return rough_need(job.config, facts.parameters)


def with_eval_sampling(config: RunConfig) -> RunConfig:
    """Unless told otherwise, evaluation samples as training does."""
    usual = QUICK_COMPLETION_LENGTH if config.scale == "quick" else FULL_COMPLETION_LENGTH
    config = filled(config, "eval.max_new_tokens", config.trainer.get("max_completion_length", usual))
    for name in SAMPLING_FIELDS:
        config = filled(config, f"eval.{name}", config.trainer.get(name, value_of(config.eval, name)))
    return config


def without_deepspeed(config: RunConfig) -> RunConfig:
    """For an algorithm that trains nothing, since ZeRO serves training only."""
    return config.model_copy(update={"hardware": config.hardware.model_copy(update={"deepspeed": DeepSpeedConfig()})})


def survey_prompts(job: Job, hold_out: HoldOut = True) -> Facts:
    """It starts no environment, though tools are part of the prompt."""
    env = job.config.env if job.config.env and job.config.env.target == TOOLS else None
    task = read_task(job.with_config(env=env), Speed.on(job.device, False, None, None), hold_out, checks_room=False)
    parts, parameters = task.parts, parameters_of(task.policy)
    system = shared_system_message(parts[""].splits.train) if "" in parts and hold_out else None
    return Facts(parameters, {key: facts_of(part, parameters) for key, part in parts.items()}, system_message=system)


class SamplingAlgorithm(Algorithm):
    """One that samples from the policy.

    Args:
        fast: Use the fast path, which reads each prompt once for its whole group and packs replies without padding.
            `false` takes transformers' `generate` and padded batches. A run falls back by itself, and says why, if its
            model fails a check at the start.
        max_rows: Replies that each device samples at once. Lower it if sampling runs out of memory. `null` is 32 on a
            CPU. On a GPU it is the largest power of two that the free memory holds, up to 1,024, or 64 off the fast
            path.
        token_budget: Tokens in one forward pass. This sets the update's memory, and changes only the rounding of its
            result. A prompt is never split, so a pass may exceed it. `null` is 4,096 on a GPU. On a CPU it is 512, or
            1,280 in 16 bits.
    """

    def __init__(
        self, fast: bool = True, max_rows: PositiveInt | None = None, token_budget: PositiveInt | None = None
    ) -> None:
        self.fast, self.max_rows, self.token_budget = fast, max_rows, token_budget

    def hold_out(self, config: RunConfig) -> HoldOut:
        return True

    def survey(self, job: Job) -> Facts:
        return survey_prompts(job, self.hold_out(job.config))

    def with_fitted_sizes(self, config: RunConfig, facts: Facts) -> RunConfig:
        return with_evaluation_size(with_reply_limit(config, facts), facts, may_shorten=True)

    def load_task(self, job: Job, fewest_training_prompts: int = 0, hold_out: HoldOut = True) -> Task:
        speed = Speed.on(torch.device(job.config.hardware.device), self.fast, self.max_rows, self.token_budget)
        return load_task(job, speed, fewest_training_prompts, hold_out)


def with_work(needs: Needs, task: Task, policy: nn.Module, count: Callable[[Tally], None]) -> Needs:
    """`count` tells a tally what the algorithm does."""
    taken = sum((needs.resident | needs.sampling).values()) - sum(needs.sampling.get(n, 0) for n in ("cache", "vLLM"))
    return replace(needs, work=count_work(task.job.config, policy, task.policy.precision.compute, count, taken))
