"""The plan's lines on the size of a run, and its warnings about sizes that look wrong for the task."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments

from exp.config.flat import value_of
from exp.config.parts import about_part, sources_of
from exp.config.scale import BatchPlan, samples_per_prompt
from exp.config.schema import RunConfig
from exp.config.trainer import engine_of
from exp.data.splits import Splits
from exp.rollout.settings import Sampling
from exp.tasks.part import Line
from exp.tasks.task import Task
from exp.training.estimates.facts import reply_length

_LONG_REPLY = 512  # tokens
_MANY_EPOCHS = 20
_FILTERS_OFF = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


@dataclass(frozen=True)
class RunLength:
    steps: int
    epochs: float

    @classmethod
    def of(cls, trainer: Mapping[str, Any], micro_batches: int) -> "RunLength":
        """As transformers' Trainer counts, with so many `micro_batches` in an epoch on each device."""
        per_epoch = max(1, math.ceil(micro_batches / trainer.get("gradient_accumulation_steps", 1)))
        if (steps := trainer.get("max_steps", -1)) < 0:
            steps = math.ceil(trainer.get("num_train_epochs", TrainingArguments.num_train_epochs) * per_epoch)
        return cls(steps, steps / per_epoch)

    @classmethod
    def on_policy(cls, trainer: Mapping[str, Any], batch: BatchPlan, prompts: int) -> "RunLength":
        uses = batch.per_generation // (batch.per_device * batch.processes) * trainer.get("num_iterations", 1)
        return cls.of(trainer, prompts // batch.prompts * uses)

    @classmethod
    def offline(cls, config: RunConfig, rows: int) -> "RunLength":
        at_once = config.trainer.get("per_device_train_batch_size", 8) * config.hardware.world_size
        rounded = math.floor if config.trainer.get("dataloader_drop_last") else math.ceil
        return cls.of(config.trainer, rounded(rows / at_once))

    def describe(self) -> str:
        epochs = f"{self.epochs:.0f}" if self.epochs >= 10 else f"{self.epochs:.2g}"
        return f"{_counted(self.steps, 'step')}, {_counted(epochs, 'epoch')}"


def describe_sampling_run(task: Task, sampler: str, sampling: Sampling, steps: int | None = None) -> list[Line]:
    """The lines of every algorithm that has a `trainer.max_completion_length`. One that trains gives its `steps`."""
    config = task.job.config
    return [
        ("replies", _describe_reply_limit(task)),
        describe_temperature(sampling),
        ("sampler", sampler),
        *_describe_samplers(config),
        *([] if steps is None else describe_training(config, steps, describe_evaluated(task))),
        *describe_origins(config),
        *warn_of_short_replies(task, "trainer.max_completion_length", config.trainer["max_completion_length"]),
    ]


def _describe_samplers(config: RunConfig) -> list[Line]:
    if not (count := config.hardware.samplers):
        return []
    sent = "the adapter" if config.model.lora else "all trained weights"
    return [("", f"on {_counted(count, 'device')} set aside, with {sent} sent there after each step")]


def describe_temperature(sampling: Sampling) -> Line:
    """With the filters that are on."""
    if not sampling.temperature:
        return "sampled", "greedily"
    values = {name: getattr(sampling, name) for name in _FILTERS_OFF}
    filters = [f"{name} {value:g}" for name, value in values.items() if value and value != _FILTERS_OFF[name]]
    return "sampled", ", ".join([f"at temperature {sampling.temperature:g}", *filters])


def describe_kl(weight: float, setting: str, where: str) -> Line:
    """`where` says what the penalty is part of."""
    if not weight:
        return "kl", f"no penalty, since {setting} is 0"
    return "kl", f"weight {weight:g} ({setting}), {where}"


def batch_factors(config: RunConfig) -> tuple[int, int, int]:
    """Of an algorithm that learns from given replies: the rows on a device, the accumulation and the devices."""
    per_device = config.trainer.get("per_device_train_batch_size", 8)
    return per_device, config.trainer.get("gradient_accumulation_steps", 1), config.hardware.world_size


def describe_batch(config: RunConfig) -> str:
    return "{} per device x {} accumulation x {}".format(*batch_factors(config))


def _describe_reply_limit(task: Task) -> str:
    if sources_of(task.job.config):
        longest = max(part.settings.reply_limit for part in task.training_parts.values())
        return f"at most {_counted(longest, 'token')}, by their source"
    config, in_evaluation = task.job.config, task.eval_sampling.max_new_tokens
    run_limit = config.trainer.get("max_completion_length", in_evaluation)
    each_turn = " in each turn" if config.env and config.env.max_turns > 1 else ""
    other = f", and {in_evaluation} in evaluation" if in_evaluation != run_limit else ""
    return f"at most {_counted(run_limit, 'token')}{each_turn}{other}"


def describe_own_sampler(task: Task) -> str:
    if task.sampler.speed.fast:
        return "exp's fast sampler, if the model passes its self-check"
    return "transformers' generate, since algo.fast is off"


def describe_training_sampler(task: Task) -> str:
    config, trainer = task.job.config, task.job.config.trainer
    engine = engine_of(trainer, config.hardware.deepspeed.shards("weights") and not config.hardware.samplers)
    if engine == "vllm" and config.hardware.samplers:
        return "vLLM"
    if engine == "vllm":
        return "vLLM's server" if trainer.get("vllm_mode") == "server" else "vLLM, on the training's devices"
    if engine == "continuous_batching":
        return "transformers' continuous batching"
    if engine == "sharded":
        return "transformers' generate on sharded weights, since trainer.ds3_gather_for_generation is off"
    if extra := sorted((trainer.get("generation_kwargs") or {}).keys() - {"eos_token_id", "stop_strings"}):
        return f"transformers' generate, which alone has {', '.join(extra)}"
    if trainer.get("cache_implementation"):
        return "transformers' generate, which alone has cache_implementation"
    if config.hardware.device == "cuda" and trainer["max_completion_length"] >= _LONG_REPLY:
        return f"{describe_own_sampler(task)}. For long replies, try trainer.use_vllm=true."
    return describe_own_sampler(task)


def describe_training(config: RunConfig, steps: int, evaluated: str) -> list[Line]:
    """`evaluated` says what one evaluation covers."""
    every = f", and every {_counted(config.eval.every, 'step')}" if config.eval.every else ""
    return [
        ("rate", _describe_rate(config.trainer, steps)),
        ("evals", f"{evaluated}, before and after training{every}"),
        ("saves", _describe_saves(config, steps)),
    ]


def describe_evaluated(task: Task) -> str:
    sets = f" and {_counted(len(task.sets), 'named set')}" if task.sets else ""
    config = task.job.config.eval
    how = f"at temperature {config.temperature:g}" if config.temperature else "greedy"
    return f"{len(task.splits.held_out)} prompts x {_counted(samples_per_prompt(config), 'sample')}{sets}, {how}"


def describe_origins(config: RunConfig) -> list[Line]:
    """Say why each setting has its value, of those that neither the command nor its recipe gave."""
    by_origin = defaultdict(list)
    for key, origin in config.origins.items():
        value = value_of(config, key)
        shown = format_rate(value) if key.endswith("_rate") else f"{value:g}" if isinstance(value, float) else value
        is_long = not isinstance(value, int | float) and key != "scale"
        by_origin[origin].append(key if is_long else f"{key}={shown}")
    texts = [f"{origin}: {', '.join(settings)}" for origin, settings in by_origin.items()]
    labels = itertools.chain(["chosen"], itertools.repeat(""))
    return list(
        zip(labels, [*texts, "other sizes are as the command or its recipe set them"] * bool(texts), strict=False)
    )


def format_rate(rate: float) -> str:
    """As people type it: 5e-4."""
    digits, exponent = f"{rate:.3e}".split("e")
    return f"{float(digits):g}e{int(exponent)}" if 0 < rate < 1 else f"{rate:g}"


def _describe_rate(trainer: Mapping[str, Any], steps: int) -> str:
    schedule = trainer.get("lr_scheduler_type", "linear")
    warmup = 0 if schedule == "constant" else _in_steps(trainer.get("warmup_steps", 0), steps)
    shape = "constant" if schedule in ("constant", "constant_with_warmup") else f"on the {schedule} schedule"
    text = f"learning rate {format_rate(trainer['learning_rate'])}, {shape}"
    if warmup:
        text += f" after {_counted(warmup, 'step')} of warm-up"
    if (critic := trainer.get("critic_learning_rate")) is not None:
        text += f"; the critic's is {format_rate(critic)}"
    return text


def _describe_saves(config: RunConfig, steps: int) -> str:
    trainer, minutes = config.trainer, config.checkpoint.minutes
    if (strategy := trainer.get("save_strategy", "steps")) == "no":
        return "only when the run is stopped"
    times = [f"every {_counted(f'{minutes:g}', 'minute')}"] if minutes else []
    if strategy == "epoch":
        times.insert(0, "every epoch")
    elif (interval := _in_steps(trainer.get("save_steps", TrainingArguments.save_steps), steps)) > 0:
        times.insert(0, f"every {_counted(interval, 'step')}")
    kept = "all"
    if limit := trainer.get("save_total_limit"):
        kept = f"the newest {limit}" + (" and the best" if config.checkpoint.keep_best and config.eval.every else "")
    return f"{' and '.join(filter(None, [', '.join(times), 'at the end']))}, keeping {kept}"


def _in_steps(count_or_share: float, steps: int) -> int:
    return int(count_or_share) if count_or_share >= 1 else math.ceil(count_or_share * steps)


def _counted(count: int | str, noun: str) -> str:
    return f"{count} {noun}" if str(count) == "1" else f"{count} {noun}s"


def warn_of_short_replies(task: Task, setting: str, run_limit: int) -> list[Line]:
    """`setting` is the key of `run_limit`, which holds where a source or a set has no limit of its own."""
    lines = []
    for key, part in task.parts.items():
        needed, limit = reply_length(part), part.settings.reply_limit if key else run_limit
        if limit < needed.least:
            own = part.settings.limit_key(setting)
            text = f"{needed.reason}, and {own}={limit} would cut most replies. Set {own}={needed.enough}."
            lines.append(("warning", about_part(key, text)))
    return lines


def warn_of_many_epochs(task: Task, length: RunLength) -> list[Line]:
    lines = []
    for key, part in task.training_parts.items():
        passes = length.epochs * task.training.passes_per_epoch(part)
        if passes > _MANY_EPOCHS and not part.is_open_ended:
            prompts = f"{len(part.splits.train)} training prompts" + (f" of {part.settings.name}" if key else "")
            advice = f"Lower {key}.share or" if key else "Train on more prompts, or lower"
            text = f"{length.steps} steps go through the {prompts} {passes:.0f} times. {advice} trainer.max_steps."
            lines.append(("warning", text))
    return lines


def warn_of_long_rows(splits: Splits, context: int | None) -> list[Line]:
    too_long = sum(count for reason, count in splits.left_out.items() if reason.startswith("rows longer"))
    if 2 * too_long <= len(splits.train) + sum(splits.left_out.values()):
        return []
    return [("warning", f"most rows are too long to be learnt. The model's context has {context or 'more'} tokens.")]
