"""`scale=auto`: the sizes that follow the data, the model and the hardware."""

import math

from exp.config.flat import value_of
from exp.config.open_settings import AUTO, filled, is_open, overruled
from exp.config.scale import FULL_COMPLETION_LENGTH, REPLY_LIMIT, BatchFields, Sizes, is_small, with_batch
from exp.config.schema import RunConfig
from exp.training.estimates.facts import Facts, PartFacts

_PER_DEVICE = "trainer.per_device_train_batch_size"
_SMALL_MODEL = 135e6  # parameters
# What two cores get through in minutes, in parameters x tokens. A reply counts as long as its limit.
_CPU_SAMPLING = _SMALL_MODEL * 256 * 16 * 20
_CPU_EVALUATION = _SMALL_MODEL * 256 * 128
_CPU_LEARNING = _SMALL_MODEL * 250_000
_IN_MINUTES = "about what a CPU does in minutes, with a model of this size"
_REPLIES_FOR_A_GPU = 128  # in a step
_EVALUATED_ON_GPUS = 2048  # replies, unless there are more prompts
_EPOCHS, _MOST_EPOCHS = 4, 20
_TOKENS_IN_A_PASS = 16_384


def with_reply_limit(config: RunConfig, facts: Facts, key: str = REPLY_LIMIT) -> RunConfig:
    """`key` is the setting that holds it. A named set gets a limit of its own, unless the user has set one for all."""
    if config.scale == "quick":
        return config
    is_stated = not is_open(config, REPLY_LIMIT) or not _may_change(config, "eval.max_new_tokens")
    sharing = [part for name, part in facts.training_parts.items() if is_open(config, f"{name}.max_new_tokens")]
    if sharing and is_open(config, REPLY_LIMIT):
        config = _limited(config, key, max(sharing, key=lambda part: part.reply.enough), _room(config, sharing))
    for name, part in facts.sets.items():
        if not is_stated or f"{name}.max_new_tokens" in config.origins:
            config = _limited(config, f"{name}.max_new_tokens", part, _room(config, [part]))
    return config


def _may_change(config: RunConfig, key: str) -> bool:
    return is_open(config, key) or key in config.origins


def _room(config: RunConfig, parts: list[PartFacts]) -> float:
    turns = config.env.max_turns if config.env else 1
    return min((part.room // (turns + (turns > 1)) for part in parts if part.room), default=math.inf)


def _limited(config: RunConfig, key: str, part: PartFacts, room: float) -> RunConfig:
    """A benchmark's own limit gives way only to a model that reasons, or to a short context."""
    if not _may_change(config, key):
        return config
    limit, origin = part.reply.enough, part.reply.reason
    if (brought := value_of(config, key)) and not (part.model_thinks and limit > brought):
        limit, origin = brought, config.origins[key]
    elif config.scale == "full" and limit <= FULL_COMPLETION_LENGTH:
        limit, origin = FULL_COMPLETION_LENGTH, "scale=full"
    if limit > room:
        limit, origin = 2 ** (max(1, int(room)).bit_length() - 1), "what the model's context has room for"
    return overruled(config, key, limit, origin)


def with_evaluation_size(config: RunConfig, facts: Facts, may_shorten: bool) -> RunConfig:
    """`may_shorten` lets a CPU take fewer prompts for the evaluations around its training."""
    if config.scale != AUTO:
        return config
    replies, prompts = _EVALUATED_ON_GPUS, {name: part.held_out for name, part in facts.training_parts.items()}
    if is_small(config):
        replies = max(64, int(_CPU_EVALUATION / facts.parameters / _reply_limit(config, facts)))
    for name in prompts if may_shorten and is_small(config) else ():
        if prompts[name] > replies // 2 and is_open(config, key := f"{name or 'dataset'}.eval_size"):
            origin = f"a CPU would take long over all {prompts[name]} held-out prompts, which algo=eval scores"
            config, prompts[name] = filled(config, key, replies // 2, origin), replies // 2
    samples = int(_between(1, replies // max(1, sum(prompts.values())), 4))
    return filled(config, "eval.samples", samples, f"for {sum(prompts.values())} held-out prompts" * (samples < 4))


def _reply_limit(config: RunConfig, facts: Facts) -> int:
    usual = config.trainer.get("max_completion_length") or config.trainer.get("response_length")
    limits = [value_of(config, f"{name}.max_new_tokens") or usual for name in facts.training_parts]
    return max((n for n in limits if isinstance(n, int) and n > 0), default=config.eval.max_new_tokens or 1)


def with_sampled_steps(config: RunConfig, facts: Facts, quick: Sizes, full: Sizes) -> RunConfig:
    """The batch, the length and the learning rate of an algorithm that learns from its own samples."""
    prompts = max(1, sum(part.prompts for part in facts.training_parts.values()))
    config = _with_sampled_batch(config, prompts, quick if is_small(config) else full)
    fields, for_prompts = BatchFields.of(config.trainer), f"for {prompts} prompts"
    replies = fields.per_device_train_batch_size * fields.gradient_accumulation_steps * config.hardware.world_size
    epoch = prompts * fields.num_generations / replies  # in steps
    steps = int(_between(min(20, _MOST_EPOCHS * epoch), _EPOCHS * epoch, full.trainer["max_steps"]))
    if is_small(config):
        in_minutes = int(_between(5, _CPU_SAMPLING / facts.parameters / replies / _reply_limit(config, facts), 40))
        origin = _IN_MINUTES if in_minutes < min(steps, 40) else f"{for_prompts}, on a CPU"
        config = filled(config, "trainer.max_steps", max(1, min(steps, in_minutes)), origin)
        return _with_cpu_rate(config, facts, quick, full)
    config = filled(config, "trainer.max_steps", max(1, steps), for_prompts)
    steps = _steps_of(config, epoch, replies) or steps
    warmup = min(full.trainer.get("warmup_steps", 0), steps // 10)
    config = filled(config, "trainer.warmup_steps", warmup, f"for {steps} steps")
    if config.model.lora and (usual := full.learning_rate(config)):
        factor = _between(1, full.trainer["max_steps"] * (full.batch or 1) / fields.num_generations / 4 / prompts, 4)
        origin = f"higher than usual, for only {prompts} prompts" if factor > 1 else "usual on GPUs"
        config = filled(config, "trainer.learning_rate", _rounded(usual * factor), origin)
    evaluated = sum(part.held_out for part in facts.parts.values()) * config.eval.samples
    every = max(min(full.eval_every or 1, math.ceil(steps / 5)), math.ceil(2 * evaluated / replies))
    return filled(config, "eval.every", every, "so that evaluating takes less time than training")


def _steps_of(config: RunConfig, epoch: float, replies: int) -> int | None:
    """By whichever length is set. One that is no number has a check of its own."""
    steps_in = {"max_steps": 1, "num_train_epochs": epoch, "total_episodes": 1 / replies}
    lengths = ((config.trainer.get(name), steps) for name, steps in steps_in.items())
    return next((math.ceil(n * steps) for n, steps in lengths if isinstance(n, int | float) and 0 < n < math.inf), None)


def _with_sampled_batch(config: RunConfig, prompts: int, usual: Sizes) -> RunConfig:
    devices, fields = config.hardware.world_size, BatchFields.of({**usual.trainer, **config.trainer})
    if usual.batch:
        wanted, origin = min(usual.batch, _REPLIES_FOR_A_GPU * devices), f"for {devices} GPU{'s' * (devices > 1)}"
        most = max(1, prompts // 4) * fields.num_generations
    else:
        accumulation = usual.trainer.get("gradient_accumulation_steps", 1)
        wanted, origin = fields.per_device_train_batch_size * accumulation * devices, "usual on a CPU"
        most = prompts * fields.num_generations
    if wanted > most:
        wanted, origin = most, f"for {prompts} prompts"
    config = filled(
        config, _PER_DEVICE, int(_between(1, wanted // devices, fields.per_device_train_batch_size)), origin
    )
    return with_batch(config, wanted, origin)


def _with_cpu_rate(config: RunConfig, facts: Facts, quick: Sizes, full: Sizes) -> RunConfig:
    """A short run needs large steps, and a larger model bears smaller ones."""
    highest, lowest = quick.learning_rate(config), full.learning_rate(config)
    if not (highest and lowest) or facts.parameters <= 1.1 * _SMALL_MODEL:
        return config
    rate = _rounded(max(lowest, highest * math.sqrt(_SMALL_MODEL / facts.parameters)))
    return filled(config, "trainer.learning_rate", rate, "for a short run of a model of this size")


def with_given_steps(config: RunConfig, facts: Facts, quick: Sizes, full: Sizes) -> RunConfig:
    """The batch and the length of an algorithm that learns from given replies."""
    usual, devices, lengths = quick if is_small(config) else full, config.hardware.world_size, facts.row_lengths
    per_device = BatchFields.of({**usual.trainer, **config.trainer}).per_device_train_batch_size
    wanted, origin = usual.batch or per_device * devices, f"usual on {'a CPU' if is_small(config) else 'GPUs'}"
    if usual.batch and (few := max(devices, len(lengths) // 16)) < wanted:
        wanted, origin = few, f"for {len(lengths)} rows"
    if (fitting := max(1, _TOKENS_IN_A_PASS // max(lengths))) < per_device:
        per_device, origin = fitting, f"for rows of up to {max(lengths)} tokens"
    config = with_batch(filled(config, _PER_DEVICE, min(per_device, wanted // devices), origin), wanted, origin)
    if is_small(config) and (share := _CPU_LEARNING / facts.parameters / sum(lengths)) < 1:
        fields = BatchFields.of(config.trainer)
        epoch = len(lengths) / (fields.per_device_train_batch_size * fields.gradient_accumulation_steps * devices)
        if (steps := max(10, int(share * epoch))) < epoch:
            config = filled(config, "trainer.max_steps", steps, f"{_IN_MINUTES}; num_train_epochs=1 learns every row")
    return _with_cpu_rate(config, facts, quick, full) if is_small(config) else config


def _between(least: float, value: float, most: float) -> float:
    return max(least, min(value, most))


def _rounded(rate: float) -> float:
    return float(f"{rate:.0e}")
