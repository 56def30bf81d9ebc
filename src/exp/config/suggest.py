"""Turn a name that we don't know into the one that was probably meant."""

import dataclasses
import difflib
import importlib
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from pydantic import BaseModel

from exp.config.schema import INTERNAL, RunConfig

# What verl, OpenRLHF, torchtune and scripts built on TRL call our settings.
_OTHER_TRAINERS = {
    "trainer.learning_rate": ["lr", "actor_learning_rate"],
    "trainer.num_generations": ["group_size", "n_samples_per_prompt", "num_samples", "grpo_samples", "n"],
    "trainer.per_device_train_batch_size": ["batch_size", "micro_batch_size", "train_batch_size"],
    "trainer.gradient_accumulation_steps": ["grad_accum", "accumulation_steps"],
    "trainer.max_completion_length": ["max_new_tokens", "max_tokens", "max_response_length", "generate_max_len"],
    "trainer.beta": ["kl_coef", "kl_coeff", "init_kl_coef", "kl_loss_coef"],
    "trainer.epsilon": ["clip_range", "cliprange", "clip_ratio", "eps_clip"],
    "trainer.kl_coef": ["kl_coeff", "init_kl_coef"],
    "trainer.cliprange": ["clip_range", "clip_ratio", "eps_clip"],
    "trainer.num_ppo_epochs": ["ppo_epochs", "update_epochs"],
    "trainer.num_mini_batches": ["mini_batch_size", "ppo_mini_batch_size"],
    "trainer.lam": ["gae_lambda", "lambda", "lambd"],
    "trainer.critic_learning_rate": ["critic_lr"],
    "trainer.target_kl": ["early_stopping"],
    "trainer.max_grad_norm": ["grad_clip", "clip_grad_norm"],
    "trainer.max_steps": ["steps", "num_steps", "total_steps", "total_training_steps"],
    "trainer.num_train_epochs": ["epochs", "num_epochs", "max_epochs", "total_epochs"],
    "trainer.save_steps": ["save_freq", "save_every"],
    "eval.every": ["test_freq", "eval_freq", "eval_every", "eval_steps"],
    "model.path": ["model_name", "model_name_or_path", "model_path", "pretrain"],
    "model.dtype": ["torch_dtype"],
    "model.attention": ["attn_implementation"],
    "model.quantization": ["load_in_4bit", "load_in_8bit"],
    "model.lora": ["use_peft", "use_lora", "peft"],
    "model.lora.r": ["lora_r", "lora_rank", "rank"],
    "model.lora.alpha": ["lora_alpha"],
    "model.lora.dropout": ["lora_dropout"],
    "model.lora.targets": ["target_modules", "lora_target_modules"],
    "dataset.path": ["dataset_name", "train_files", "prompt_data"],
    "hardware.processes": ["nproc_per_node", "num_processes", "num_gpus", "n_gpus_per_node", "gpus"],
    "hardware/deepspeed": ["deepspeed", "zero_stage"],
    "run_dir": ["output_dir", "resume", "resume_from_checkpoint"],
}
_MISPLACED = {
    "dataset.path": "This dataset takes no dataset.path. To read your own file, add dataset=file.",
    "experiment": "An experiment's file must start with the line: # @package _global_",
}


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Swapped letters are the likeliest slip, so a close name with the very same letters wins."""
    matches = difflib.get_close_matches(name, list(known), cutoff=cutoff)
    return max(matches, key=lambda match: sorted(match) == sorted(name), default=None)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing if no known name is close."""
    match = closest(name, known)
    return f" Did you mean {match}?" if match else ""


def unknown_key(key: str, siblings: Iterable[str]) -> str:
    """The message for a dotted `key` whose section holds only `siblings`."""
    if key in _MISPLACED:
        return _MISPLACED[key]
    section, _, name = key.rpartition(".")
    prefix = f"{section}." if section else ""
    siblings = sorted(siblings)
    typo, distant = closest(name, siblings, cutoff=0.8), closest(name, siblings)
    guess = _our_name(name, siblings) or (typo and prefix + typo) or _elsewhere(name) or (distant and prefix + distant)
    if guess:
        return f"{key} is not a setting. Did you mean {guess}?"
    if 0 < len(siblings) <= 20:
        return f"{key} is not a setting. Here you can set: {', '.join(siblings)}."
    return f"{key} is not a setting. docs/reference.md lists them."


def section_type(annotation: Any) -> type[BaseModel] | None:
    """The section class inside an annotation such as `Lora | None`."""
    candidates = (annotation, *get_args(annotation))
    return next((c for c in candidates if isinstance(c, type) and issubclass(c, BaseModel)), None)


def _our_name(alias: str, siblings: list[str]) -> str | None:
    """Of the keys that algorithms have for it, the one that this algorithm has."""
    keys = [key for key, aliases in _OTHER_TRAINERS.items() if alias in aliases]
    return max(keys, key=lambda key: key.rpartition(".")[2] in siblings, default=None)


def _elsewhere(name: str) -> str | None:
    """A setting of this very name in another section."""
    return next((key for key in _every_key() if key.rpartition(".")[2] == name), None)


def schema_keys() -> Iterator[str]:
    return (key for key in _keys_of(RunConfig) if key not in INTERNAL)


def _every_key() -> Iterator[str]:
    yield from schema_keys()
    # Last, and only on the way to an error, because importing TRL takes seconds.
    yield from (f"trainer.{field.name}" for field in dataclasses.fields(importlib.import_module("trl").GRPOConfig))


def _keys_of(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    yield from (prefix + (field.alias or name) for name, field in section.model_fields.items())
    for name, field in section.model_fields.items():
        if inner := section_type(field.annotation):
            yield from _keys_of(inner, f"{prefix}{name}.{'NAME.' if name == 'reward' else ''}")
