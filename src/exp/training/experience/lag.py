"""`algo.lag`: the settings that correct for stale samples, those that can't, and the plan's lines."""

from typing import Annotated, Any

from pydantic import Field

from exp.config.schema import SAMPLING_FIELDS, RunConfig
from exp.errors import UserError
from exp.tasks.part import Line
from exp.tasks.task import Task

Lag = Annotated[int, Field(ge=0, le=64)]

# A branch that changes one of these has the prompts in flight answered anew.
SAMPLING_SETTINGS = (
    *("seed", "env", "dataset", "model"),
    *(f"trainer.{name}" for name in SAMPLING_FIELDS),
    *("trainer.max_completion_length", "trainer.generation_kwargs", "trainer.chat_template_kwargs"),
    *("trainer.use_vllm", "trainer.vllm_structured_outputs_regex", "trainer.vllm_importance_sampling_correction"),
)
_CORRECTION = "vllm_importance_sampling_correction"
_DEFAULTS = {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": 2.0}


def lag_of(config: RunConfig) -> int:
    return int(config.algo.arguments.get("lag") or 0)


def with_lag_defaults(trainer: dict[str, Any], config: RunConfig) -> dict[str, Any]:
    """Refuses a sampler that doesn't give the probabilities which the correction needs."""
    if not (lag := lag_of(config)) or not trainer.get(_CORRECTION, True):
        return trainer
    penalizes = trainer.get("repetition_penalty", 1) != 1
    filters = penalizes or trainer.get("top_k") or trainer.get("top_p", 1) < 1 or trainer.get("min_p")
    extra = trainer.get("generation_kwargs") or {}
    problems = {
        "trainer.repetition_penalty with vLLM": penalizes and trainer.get("use_vllm"),
        "trainer.use_transformers_continuous_batching with top_k, top_p, min_p or repetition_penalty": filters
        and trainer.get("use_transformers_continuous_batching"),
        "trainer.generation_kwargs.num_beams": extra.get("num_beams", 1) != 1,
        "trainer.generation_kwargs.prompt_lookup_num_tokens": extra.get("prompt_lookup_num_tokens"),
    }
    for problem in filter(problems.get, problems):
        raise UserError(
            f"algo.lag={lag} corrects stale samples by the sampler's log-probabilities, which {problem} doesn't give. "
            "Remove one of them."
        )
    return _DEFAULTS | trainer


def samples_during_update(task: Task) -> bool:
    """Whether separate samplers may. Another thread then plays the episodes."""
    return not any(part.collector.needs_main_thread for part in task.training_parts.values())


def describe_lag(task: Task) -> list[Line]:
    if not (lag := lag_of(config := task.job.config)):
        return []
    mode, most = (config.trainer.get(name) for name in _DEFAULTS)
    how = (
        f"corrected by importance weights ({mode}, at {most})"
        if config.trainer.get(_CORRECTION, True)
        else "not corrected"
    )
    lines = [("lag", f"batches are sampled {lag} ahead of the update, and stale samples are {how}")]
    for reward in task.rewards.each:
        function = reward.function
        has_state = hasattr(function.inner, "state_dict")
        if not (function.is_built_in or function.concurrency or (function.is_async and not has_state)):
            advice = f"If it only waits and is thread-safe, set reward.{reward.name}.concurrency=16."
            lines.append(("note", f"training waits while reward.{reward.name} runs. {advice}"))
    if config.hardware.samplers and not samples_during_update(task):
        advice = "Make them async, or if they are thread-safe set env.threads=16."
        lines.append(("note", f"the samplers wait during the update, since env has plain functions. {advice}"))
    return lines
