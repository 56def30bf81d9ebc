"""What it means to change a setting: for a resumed run, for a branch, and for the report.

A field of the schema states its roles in its annotation, and they hold for every key under it. A setting with no role
changes what is learnt: a resumed run must keep it, a branch may change it, and the report tells runs apart by it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto
from functools import cache
from typing import Any, get_args, get_origin

from pydantic import BaseModel


class Role(Flag):
    NONE = 0
    RESUMABLE = auto()  # a resumed run may change it
    POOLED = auto()  # runs that differ in it are seeds of one experiment
    EXTENDS = auto()  # a change gives a finished run more to do
    PER_FOLDER = auto()  # a branch has its own, and doesn't list it as a change
    PER_ATTEMPT = auto()  # it comes from today's command, and never from a saved config

    # A branch must keep these, since that part of the checkpoint follows from them.
    WEIGHTS = auto()
    OPTIMIZER = auto()
    DATA_ORDER = auto()

    EVALUATION = auto()  # held-out scores from before and after a change can't be compared
    KEEPS_SCORES = auto()  # of a reward: it says what is made of the scores, and changes none

    INCIDENTAL = RESUMABLE | POOLED  # it changes at most the speed, the rounding or what is saved
    BOOKKEEPING = INCIDENTAL | PER_FOLDER
    LENGTH = RESUMABLE | EXTENDS


@dataclass(frozen=True, eq=False)
class KeyRoles:
    """Annotates a section whose keys are declared by a class that imports torch, which the report can't."""

    by_name: Mapping[str, Role]


TRAINER_ROLES = KeyRoles(
    {
        "max_steps": Role.LENGTH,
        "num_train_epochs": Role.LENGTH,
        "total_episodes": Role.LENGTH,
        "save_steps": Role.INCIDENTAL,
        "save_strategy": Role.INCIDENTAL,
        "save_total_limit": Role.INCIDENTAL,
        "logging_steps": Role.INCIDENTAL,
        "ddp_timeout": Role.INCIDENTAL,
        "vllm_server_base_url": Role.INCIDENTAL,
        "vllm_server_host": Role.INCIDENTAL,
        "vllm_server_port": Role.INCIDENTAL,
        "vllm_server_timeout": Role.INCIDENTAL,
        "vllm_group_port": Role.INCIDENTAL,
        "vllm_gpu_memory_utilization": Role.INCIDENTAL,
        "vllm_enable_sleep_mode": Role.INCIDENTAL,
        "sync_ref_model": Role.WEIGHTS,
        "optim": Role.OPTIMIZER,
        "optim_args": Role.OPTIMIZER,
        "per_device_train_batch_size": Role.DATA_ORDER,
        "gradient_accumulation_steps": Role.DATA_ORDER,
        "generation_batch_size": Role.DATA_ORDER,
        "steps_per_generation": Role.DATA_ORDER,
        "num_iterations": Role.DATA_ORDER,
        "num_generations": Role.DATA_ORDER,
        "shuffle_dataset": Role.DATA_ORDER,
        "max_length": Role.DATA_ORDER,
        "packing": Role.DATA_ORDER,
        "chat_template_kwargs": Role.EVALUATION,
        "generation_kwargs": Role.EVALUATION,
    }
)
ALGO_ROLES = KeyRoles(
    {
        "_target_": Role.WEIGHTS,
        "critic": Role.WEIGHTS,
        "dynamic_sampling": Role.DATA_ORDER,
        "lag": Role.DATA_ORDER,
        "max_rows": Role.INCIDENTAL,
        "token_budget": Role.INCIDENTAL,
        "teacher": Role.EVALUATION,
        "beta": Role.EVALUATION,
    }
)

_CLIENT = dict.fromkeys(("key_variable", "threads", "timeout", "retries"), Role.INCIDENTAL)
_REWARD_CLIENT = {**_CLIENT, "batch_size": Role.INCIDENTAL, "url": Role.RESUMABLE}  # a server may move, or be another
# By `_target_`, since a user's own callable may mean something else by the same name.
ARGUMENT_ROLES = {
    "exp.rewards.judge.Judge": _REWARD_CLIENT,
    "exp.rewards.http.HttpReward": _REWARD_CLIENT,
    "exp.algos.pairs.MakePairs": _CLIENT,
}


@cache
def declared_roles(section: type[BaseModel], key: str) -> Role:
    """The roles of every field on the way to a dotted key."""
    name, _, rest = key.partition(".")
    if (field := section.model_fields.get(name)) is None:
        return Role.NONE
    roles = Role.NONE
    for mark in field.metadata:
        if isinstance(mark, Role):
            roles |= mark
        elif isinstance(mark, KeyRoles):
            roles |= mark.by_name.get(rest.partition(".")[0], Role.NONE)
    if get_origin(field.annotation) is dict:
        rest = rest.partition(".")[2]  # past a name that the user chose
    for inner in (field.annotation, *get_args(field.annotation)):
        if isinstance(inner, type) and issubclass(inner, BaseModel):
            roles |= declared_roles(inner, rest)
    return roles


def argument_roles(key: str, settings: Mapping[str, Any]) -> Role:
    """The roles of a callable's argument. `settings` are flattened, and name the callable."""
    section, _, name = key.rpartition(".")
    return ARGUMENT_ROLES.get(str(settings.get(f"{section}._target_")), {}).get(name, Role.NONE)


def fields_with(section: type[BaseModel], role: Role) -> tuple[str, ...]:
    return tuple(name for name in section.model_fields if role in declared_roles(section, name))
