"""Check `trainer.*` against the argument class of TRL or transformers that it will fill."""

import dataclasses
import enum
import importlib.util
from collections.abc import Callable, Container, Mapping
from datetime import timedelta
from functools import cache
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, create_model

from exp.config.lacking import Lack, can_do_without
from exp.config.parse import parse
from exp.config.schema import SAMPLING_FIELDS
from exp.config.suggest import did_you_mean
from exp.errors import UserError


def _ratio(value: Any) -> Any:
    if not isinstance(value, int | float) or not 0 <= value < 1:
        raise UserError(f"trainer.warmup_ratio={value!r}: should be at least 0 and less than 1.")
    return value


# Older name -> today's name, and how the value carries over. An entry is never removed.
RENAMED: dict[str, tuple[str, Callable[[Any], Any] | None]] = {
    "warmup_ratio": ("warmup_steps", _ratio),  # which reads a value below 1 as a share of the run
    "response_length": ("max_completion_length", None),
    "per_gpu_train_batch_size": ("per_device_train_batch_size", None),
    "gradient_checkpointing_kwargs": ("activation_checkpointing_kwargs", None),
    "vllm_guided_decoding_regex": ("vllm_structured_outputs_regex", None),
    "vllm_max_model_len": ("vllm_max_model_length", None),
    "vllm_importance_sampling_cap": ("vllm_importance_sampling_clip_max", None),
    "use_transformers_paged": ("use_transformers_continuous_batching", None),
    "wandb_log_unique_prompts": ("log_unique_prompts", None),
}

# What a prompt looks like and what ends a reply: part of the task, whichever algorithm works on it.
TASK_FIELDS = ("max_completion_length", "chat_template_kwargs", "generation_kwargs")
HEEDED_WITHOUT_TRAINING = (*TASK_FIELDS, "ddp_timeout")

USUAL_TIMEOUT = timedelta(minutes=30)  # transformers' default for ddp_timeout

# What to use -> the fields that follow from it.
_OWNERS = {
    "seed": ["seed", "data_seed"],
    "name": ["run_name"],
    "run_dir": ["output_dir", "logging_dir", "resume_from_checkpoint", "overwrite_output_dir"],
    "algo": ["do_train", "do_eval", "do_predict"],
    "hardware": ["use_cpu", "no_cuda", "local_rank", "ddp_backend"],
    "hardware/deepspeed": ["deepspeed", "fsdp", "fsdp_config", "parallelism_config"],
    "model.dtype": ["bf16", "fp16", "bf16_full_eval", "fp16_full_eval"],
    "model.gradient_checkpointing": ["gradient_checkpointing", "activation_checkpointing"],
    "model.kwargs": ["model_init_kwargs"],
    "model.trust_remote_code": ["trust_remote_code"],
    "model.tokenizer": ["tokenizer"],
    "model.path": ["sft_model_path"],
    "reward.rm.path": ["reward_model_path"],
    "model.special_tokens.eos_token or trainer.generation_kwargs.eos_token_id": ["stop_token", "stop_token_id"],
    "dataset.max_prompt_tokens": ["max_prompt_length"],
    "env.max_turns": ["max_tool_calling_iterations"],
    "reward.NAME.weight": ["reward_weights"],
    "eval.every": [
        *("eval_strategy", "evaluation_strategy", "eval_steps", "eval_delay", "eval_on_start"),
        "num_sample_generations",
        *("load_best_model_at_end", "metric_for_best_model", "greater_is_better"),
    ],
    "eval.samples": ["num_generations_eval"],
    "algo.max_rows": ["per_device_eval_batch_size", "local_rollout_forward_batch_size"],
    "export.hub_id": ["push_to_hub", "hub_model_id", "hub_strategy", "hub_always_push", "hub_revision"],
    "export.private": ["hub_private_repo"],
    "trainer.save_strategy=no (a checkpoint without its optimizer can't resume)": ["save_only_model"],
    "the HF_TOKEN environment variable": ["hub_token"],
}
OWNED = {field: owner for owner, fields in _OWNERS.items() for field in fields}

_FIELDS_FOR_GENERATION_KWARGS = {
    **{name: name for name in SAMPLING_FIELDS},
    **dict.fromkeys(("max_new_tokens", "max_tokens"), "max_completion_length"),
    "stop": "generation_kwargs.stop_strings",
    "stop_token_ids": "generation_kwargs.eos_token_id",
    **dict.fromkeys(("num_return_sequences", "n"), "num_generations"),
}
_VLLM_RELEASE = "vllm==0.30.0"  # a later one would replace torch
_PACKAGES = {"use_vllm": "vllm", "use_liger_kernel": "liger_kernel"}
_VLLM = Lack(f"vLLM (pip install {_VLLM_RELEASE})", "that vLLM is installed where the run will be")
_REPORTERS = ("wandb", "mlflow", "comet_ml", "trackio", "swanlab", "clearml")

# TRL notices a bad value in these only at the first step, or never.
_NARROWER: dict[str, Any] = {
    "per_device_train_batch_size": PositiveInt,
    "gradient_accumulation_steps": PositiveInt,
    "generation_batch_size": PositiveInt | None,
    "steps_per_generation": PositiveInt | None,
    "num_iterations": PositiveInt,
    "num_generations": PositiveInt,
    "num_train_epochs": PositiveFloat,
    "max_completion_length": PositiveInt,
    "learning_rate": NonNegativeFloat,
    "beta": NonNegativeFloat,
    "temperature": PositiveFloat,
    "top_p": Annotated[float, Field(gt=0, le=1)],
    "top_k": Annotated[int, Field(ge=0)],
    "min_p": Annotated[float, Field(ge=0, le=1)] | None,
    "repetition_penalty": PositiveFloat,
    "generation_kwargs": dict[str, Any] | None,
    "chat_template_kwargs": dict[str, Any] | None,
    "loss_type": Literal["grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"],
    "scale_rewards": Literal["group", "batch", "none", True, False],
    "importance_sampling_level": Literal["token", "sequence"],
    "multi_objective_aggregation": Literal["sum_then_normalize", "normalize_then_sum"],
    "vllm_importance_sampling_mode": Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"],
    "vllm_mode": Literal["colocate", "server"],
    "save_strategy": Literal["steps", "epoch", "no"],
    "max_length": PositiveInt | None,
    "ddp_timeout": PositiveInt,
}
_OFFLINE_LOSSES = Literal["nll", "dft"], list[str] | str


def checked_trainer(values: Mapping[str, Any], argument_class: type) -> dict[str, Any]:
    """`values` under today's names, each of the type that `argument_class` wants.

    The class may list in `UNUSED` the fields that it inherits but doesn't heed, each with the key to use, if any.
    """
    values, unused = _renamed(values), getattr(argument_class, "UNUSED", {})
    for name in values:
        if name in OWNED:
            raise UserError(f"trainer.{name} is set by the run. Use {OWNED[name]} instead.")
        if name in unused:
            advice = f"Use {unused[name]} instead." if unused[name] else "Remove it."
            raise UserError(f"trainer.{name} is a setting of TRL's that this algorithm doesn't heed. {advice}")
    checked = parse(_schema(argument_class), values, "trainer").model_dump(mode="json", exclude_unset=True)
    _check_generation_kwargs(checked)
    _check_packages(checked)
    return checked


@cache
def _schema(argument_class: type) -> type[BaseModel]:
    unused = getattr(argument_class, "UNUSED", {})
    samples = hasattr(argument_class, "num_generations")  # SFT and DPO have losses of their own
    narrower = _NARROWER if samples else {**_NARROWER, "loss_type": _OFFLINE_LOSSES[hasattr(argument_class, "beta")]}
    fields: dict[str, Any] = {
        field.name: (narrower.get(field.name) or _enum_if_any(field.type), None)
        for field in dataclasses.fields(argument_class)
        if field.init and field.name not in OWNED and field.name not in unused
    }
    config = ConfigDict(extra="forbid", arbitrary_types_allowed=True, protected_namespaces=(), allow_inf_nan=False)
    return create_model("Trainer", __config__=config, **fields)


def renamed_keys(keys: Container[str]) -> list[str]:
    """Today's keys for those of these dotted keys that are older names."""
    return [f"trainer.{new}" for old, (new, _) in RENAMED.items() if f"trainer.{old}" in keys]


def engine_of(trainer: Mapping[str, Any], is_sharded: bool) -> Literal["vllm", "continuous_batching", "sharded", "own"]:
    """What samples during training."""
    if trainer.get("use_vllm"):
        return "vllm"
    if trainer.get("use_transformers_continuous_batching"):
        return "continuous_batching"
    return "sharded" if is_sharded and not trainer.get("ds3_gather_for_generation", True) else "own"


def timeout_of(trainer: Mapping[str, Any]) -> timedelta:
    """How long one rank or node waits for another."""
    return timedelta(seconds=trainer["ddp_timeout"]) if "ddp_timeout" in trainer else USUAL_TIMEOUT


def _check_generation_kwargs(trainer: Mapping[str, Any]) -> None:
    for name in trainer.get("generation_kwargs") or {}:
        if field := _FIELDS_FOR_GENERATION_KWARGS.get(name):
            raise UserError(f"trainer.generation_kwargs.{name} has a field of its own. Use trainer.{field}.")
        if not trainer.get("use_vllm"):  # which has names of its own, and checks them
            known = vars(importlib.import_module("transformers").GenerationConfig())
            if name not in known:
                raise UserError(f"trainer.generation_kwargs.{name} is not a setting.{did_you_mean(name, known)}")


def _check_packages(trainer: Mapping[str, Any]) -> None:
    reporters = trainer.get("report_to") or []
    needs = {name: package for name, package in _PACKAGES.items() if trainer.get(name)}
    needs |= {
        f"report_to={n}": n for n in ([reporters] if isinstance(reporters, str) else reporters) if n in _REPORTERS
    }
    for name, package in needs.items():
        if importlib.util.find_spec(package) is None and not (package == "vllm" and can_do_without(_VLLM)):
            wanted = _VLLM_RELEASE if package == "vllm" else package
            raise UserError(f"trainer.{name} needs a package that is not installed: pip install {wanted}")


def _renamed(values: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(values)
    for old in values.keys() & RENAMED.keys():
        new, convert = RENAMED[old]
        if new in values:
            raise UserError(f"trainer.{old} is the older name of trainer.{new}. Set only one of them.")
        value = result.pop(old)
        result[new] = convert(value) if convert else value
    return result


def _enum_if_any(annotation: Any) -> Any:
    """`SchedulerType | str` would let any misspelling through."""
    members = get_args(annotation)
    return next((m for m in members if isinstance(m, type) and issubclass(m, enum.Enum)), annotation)
