"""Datasets, rewards and algorithms are callables named by `_target_`. Their signatures are their schemas."""

import copy
import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, create_model

from exp.config.parse import parse
from exp.config.schema import Component
from exp.config.suggest import did_you_mean
from exp.errors import UserError, first_line

ComponentT = TypeVar("ComponentT", bound=Component)

# A target that declares one of these parameters gets it from the run, not from the config.
PROVIDED = ("device", "has_bf16", "setting", "count_tokens")
INSTRUCTIONS = "exp.data.named.instructions.load_instructions"
BOUND_KEYS = ("at_least", "at_most")


def search_working_directory() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def import_object(path: str, setting: str) -> Any:
    """The object at `module.name` or `module:name`, where the module may be in the working directory."""
    search_working_directory()
    try:
        return pkgutil.resolve_name(path)
    except ModuleNotFoundError as error:
        hint = "Modules are looked for in the working directory and on PYTHONPATH."
        raise UserError(f"{setting}={path}: there is no module {error.name}. {hint}") from None
    except AttributeError as error:
        hint = did_you_mean(error.name or "", dir(error.obj))
        raise UserError(f"{setting}={path}: {first_line(error)}.{hint}") from None
    except (Exception, SystemExit) as error:
        raise UserError(f"{setting}={path} can't be imported as module.name: {type(error).__name__}: {error}") from None


def checked(component: ComponentT, where: str, within: Component | None = None) -> ComponentT:
    """The component with its arguments validated and their defaults written out.

    `within` is a larger section that it was taken from, whose keys a misspelt one may have meant.
    """
    arguments = _arguments(component, _target(component, where), where, within)
    values = arguments.model_dump(mode="json", by_alias=True, exclude=_opaque(arguments))
    return component.model_copy(update={k: v for k, v in values.items() if k not in type(component).model_fields})


def build(component: Component, where: str, **provided: Any) -> Any:
    return factory(component, where, **provided)()


def factory(component: Component, where: str, **provided: Any) -> Callable[[], Any]:
    """What calls the component's target. This is the project's one place that does."""
    target = _target(component, where)
    arguments = _arguments(component, target, where)
    fields = type(arguments).model_fields
    named = {(fields[name].alias if name in fields else None) or name: value for name, value in arguments}
    offered = {**provided, "setting": where}
    wanted = {name: value for name, value in offered.items() if name in inspect.signature(target).parameters}
    return lambda: target(**copy.deepcopy(named), **wanted)


def _target(component: Component, where: str) -> Callable[..., Any]:
    target: Callable[..., Any] = import_object(component.target, f"{where}._target_")
    if not callable(target):
        raise UserError(f"{where}._target_={component.target} must name a function or a class.")
    if where.startswith("reward.") and "completions" in inspect.signature(target).parameters:
        raise UserError(
            f"{where}._target_={component.target} must return a reward, but is one. "
            f"Write _target_: exp.rewards.function.from_function, and function: {component.target}"
        )
    return target


def _arguments(
    component: Component, target: Callable[..., Any], where: str, within: Component | None = None
) -> BaseModel:
    parameters = _parameters(component, target, where)
    # Fields go by alias, since a parameter may share a name with one of BaseModel's own attributes.
    fields: dict[str, Any] = {
        f"argument_{p.name}": (
            Any if p.annotation is p.empty else p.annotation,
            Field(... if p.default is p.empty else p.default, alias=p.name),
        )
        for p in parameters
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name not in PROVIDED
    }
    takes_anything = any(p.kind is p.VAR_KEYWORD for p in parameters)
    config = ConfigDict(
        extra="allow" if takes_anything else "forbid", arbitrary_types_allowed=True, coerce_numbers_to_str=True
    )
    schema = create_model("Arguments", __config__=config, **fields)
    # A parameter named like one of the section's own settings, such as a dataset's `size`, gets that setting.
    own = type(component).model_fields.keys() - {"target"}
    shared = {p.name: value for p in parameters if p.name in own and (value := getattr(component, p.name)) is not None}
    if takes_anything:  # a target with **kwargs gets the bounds as arguments of its own
        shared |= {name: value for name in BOUND_KEYS if (value := getattr(component, name, None)) is not None}
    return parse(
        schema,
        {**shared, **component.arguments},
        where,
        beside=type(within or component).model_fields.keys() - {"target"},
    )


def _parameters(component: Component, target: Callable[..., Any], where: str) -> list[inspect.Parameter]:
    """`dataset=instructions` takes those of the dataset that gives its prompts too."""
    own = inspect.signature(target, eval_str=True).parameters
    if component.target != INSTRUCTIONS:
        return list(own.values())
    loader = _target(parse(Component, component.arguments.get("loader") or {}, f"{where}.loader"), f"{where}.loader")
    named = {name: p for name, p in own.items() if p.kind is not p.VAR_KEYWORD}
    return list((inspect.signature(loader, eval_str=True).parameters | named).values())


def _opaque(arguments: BaseModel) -> set[str]:
    """Defaults that YAML can't hold, such as a function, stay in the code."""
    plain = (str, int, float, list, tuple, dict, type(None))
    return {
        name for name, value in arguments if name not in arguments.model_fields_set and not isinstance(value, plain)
    }
