"""From `hardware.deepspeed` to DeepSpeed's own JSON, and back from the user's file."""

import json
from typing import Any

from exp.config.parse import parse
from exp.config.schema import DeepSpeedConfig, HardwareConfig, ModelConfig
from exp.errors import UserError

STAGE = "hardware.deepspeed.stage"
# transformers fills each "auto" from the trainer's arguments, so that batch sizes and precision are stated once.
_FROM_THE_RUN = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}
_PRECISIONS = ("bf16", "fp16")
_FROM_THE_TRAINER = ("optimizer", "scheduler", "bfloat16", "amp")


def deepspeed_json(config: DeepSpeedConfig) -> dict[str, Any] | None:
    if config.stage == 0:
        return None
    unfilled = {key for key, value in config.zero_optimization.items() if value == "auto" and key.startswith("stage3_")}
    zero = {key: value for key, value in config.zero_optimization.items() if config.stage == 3 or key not in unfilled}
    return {
        "zero_allow_untested_optimizer": True,
        # DeepSpeed's own CPU Adam would replace trainer.optim, and needs a compiler on every node.
        "zero_force_ds_cpu_optimizer": False,
        **{key: value for key, value in config.other.items() if key not in _FROM_THE_TRAINER},
        **_FROM_THE_RUN,
        **{name: {**config.other.get(name, {}), "enabled": "auto"} for name in _PRECISIONS},
        "zero_optimization": {
            "reduce_bucket_size": "auto",
            **zero,
            "stage3_gather_16bit_weights_on_model_save": True,
            "stage": config.stage,
        },
    }


def possible_stages(model: ModelConfig, hardware: HardwareConfig) -> tuple[int, ...]:
    """Those that `auto` chooses from, lowest first."""
    if hardware.world_size == 1 and not hardware.deepspeed.has_own_settings:
        return (0,)
    return (0, 2) if model.quantization else (0, 2, 3)


def overruled_note(config: DeepSpeedConfig) -> list[tuple[str, str]]:
    """A line for the plan, if the run replaces any of the user's settings."""
    stated = {key: config.other[key] for key in (*_FROM_THE_RUN, *_FROM_THE_TRAINER) if key in config.other}
    stated |= {f"{name}.enabled": config.other.get(name, {}).get("enabled", "auto") for name in _PRECISIONS}
    keys = ", ".join(key for key, value in stated.items() if value != "auto")
    return [("note", f"these DeepSpeed settings come from the run instead: {keys}")] if keys else []


def with_file_read(config: DeepSpeedConfig) -> DeepSpeedConfig:
    """The run keeps the file's contents, so that a later edit can't change it."""
    if config.path is None:
        return config
    where = f"hardware.deepspeed.path={config.path}"
    try:
        other = json.loads(config.path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{where} can't be read as JSON: {error}") from None
    zero = other.pop("zero_optimization", None) if isinstance(other, dict) else None
    if not isinstance(zero, dict) or (stage := zero.pop("stage", None)) not in (1, 2, 3):
        raise UserError(f"{where} needs zero_optimization.stage 1, 2 or 3. Without ZeRO, use hardware/deepspeed=none.")
    if not all(isinstance(other.get(name, {}), dict) for name in _PRECISIONS):
        raise UserError(f'{where}: bf16 and fp16 should be objects, such as {{"enabled": "auto"}}.')
    values = {"stage": stage, "zero_optimization": zero | config.zero_optimization, "other": other | config.other}
    return parse(DeepSpeedConfig, values, "hardware.deepspeed")


def check_deepspeed(config: DeepSpeedConfig) -> None:
    """By DeepSpeed's own schema, which takes seconds to import."""
    if config.stage == 0:
        return
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
    from pydantic import ValidationError

    if config.offloads("param") and config.stage != 3:
        raise UserError("hardware.deepspeed.zero_optimization.offload_param needs stage 3. Remove it, or use zero3.")
    try:
        DeepSpeedZeroConfig(stage=config.stage, **{k: v for k, v in config.zero_optimization.items() if v != "auto"})
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise UserError(f"DeepSpeed refuses hardware.deepspeed.zero_optimization.{'; '.join(problems)}.") from None
    except TypeError:
        raise UserError("The stage is a key of its own. Use hardware.deepspeed.stage.") from None
    if config.other:
        _check_other_keys(config)


def _check_other_keys(config: DeepSpeedConfig) -> None:
    from deepspeed.runtime.config import DeepSpeedConfig as Theirs

    ours = (*_FROM_THE_RUN, *_FROM_THE_TRAINER, *_PRECISIONS)
    stated = {key: value for key, value in config.other.items() if key not in ours and value != "auto"}
    try:
        Theirs({**stated, "train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": config.stage}})
    except (ValueError, TypeError, AssertionError, AttributeError) as error:
        raise UserError(f"DeepSpeed refuses hardware.deepspeed: {' '.join(str(error).split())}") from None
