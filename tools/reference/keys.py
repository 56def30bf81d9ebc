"""The keys of a run: the fields of the schema, and the parameters of each `_target_`."""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from exp.config.components import PROVIDED
from exp.config.limits import LIMITS, LIMITS_OF_TARGETS
from exp.config.schema import INTERNAL, SAMPLING_FIELDS, DatasetConfig, RunConfig
from tools.reference.choices import ROOT, Choice, choice
from tools.reference.docstrings import descriptions, is_ours, own_descriptions

REQUIRED = "???"
# What a run that chooses nothing has in place of the schema's defaults
_COMPOSED = {
    **{f"eval.{name}": "auto" for name in SAMPLING_FIELDS},
    **choice("model", ROOT.picks["model"]).values,
    **ROOT.values,
}


class Key(NamedTuple):
    name: str
    default: Any
    description: str
    annotation: Any
    limit: int | None = None
    target: str | None = None

    @property
    def options(self) -> list[Any]:
        """The values that it must be one of, or for a mapping its keys."""
        parts = list(_parts(self.annotation))
        return [option for part in parts if get_origin(part) is Literal for option in get_args(part)]

    def bound(self, kind: Literal["ge", "le"]) -> float | None:
        return next((getattr(part, kind) for part in _parts(self.annotation) if hasattr(part, kind)), None)


def _parts(annotation: Any) -> Iterator[Any]:
    """All that an annotation is made of, constraints included."""
    yield annotation
    if isinstance(annotation, FieldInfo):
        inner = [annotation.annotation, *annotation.metadata]
    else:
        inner = list(get_args(annotation))
    for part in inner:
        yield from _parts(part)


def section_in(annotation: Any) -> tuple[str, type[BaseModel] | None]:
    """The section that it holds, after `NAME.` if it holds several by name."""
    parts = list(_parts(annotation))
    section = next((part for part in parts if inspect.isclass(part) and issubclass(part, BaseModel)), None)
    return "NAME." if dict in map(get_origin, parts) else "", section


def _with_inner(key: Key) -> Iterator[Key]:
    """The key, and those under it."""
    yield key
    step, section = section_in(key.annotation)
    if section:
        for inner in _fields(section, f"{key.name}.{step}"):
            yield from _with_inner(inner)


def _fields(section: type[BaseModel], prefix: str) -> Iterator[Key]:
    """Those that a source or a set has from `DatasetConfig` are listed once, under `dataset`."""
    is_part = issubclass(section, DatasetConfig) and section is not DatasetConfig
    texts = descriptions(section)
    for name, field in section.model_fields.items():
        if field.alias == "_target_" or name in INTERNAL or (is_part and name in DatasetConfig.model_fields):
            continue
        default = field.get_default(call_default_factory=True)
        default = _COMPOSED.get(key := prefix + name, REQUIRED if default is PydanticUndefined else default)
        yield Key(key, default, texts.get(name, ""), field, LIMITS.get(key))


def schema_keys(section: str = "") -> list[Key]:
    """Those of a section of the run, or else those that are in none."""
    top = list(_fields(RunConfig, ""))
    if section:
        return [key for own in top if own.name == section for key in _with_inner(own)][1:]
    return [key for key in top if key.name != "trainer" and not section_in(key.annotation)[1]]


def target_keys(chosen: Choice) -> list[Key]:
    """Its parameters, but for those that its whole group has. A library's are described by comments in the file."""
    texts = descriptions(chosen.target) if is_ours(chosen.target) else chosen.comments
    taken = {*PROVIDED, *(key.name.rpartition(".")[2] for key in schema_keys(chosen.group))}
    limits, keys = LIMITS_OF_TARGETS.get(str(chosen.target_name), {}), []
    for name, parameter in inspect.signature(chosen.target).parameters.items():
        if name not in taken and parameter.kind is not parameter.VAR_KEYWORD:
            key = chosen.prefix + name
            default = chosen.values.get(key, REQUIRED if parameter.default is parameter.empty else parameter.default)
            described = texts.get(name, ""), parameter.annotation, limits.get(key), chosen.target_name
            keys += _with_inner(Key(key, default, *described))
    return keys


def own_trainer_keys(algorithm: Choice) -> list[Key]:
    """The fields that its argument class adds to TRL's, or describes anew."""
    arguments = algorithm.target.argument_class
    texts, inherited = own_descriptions(arguments), {field.name for field in dataclasses.fields(arguments.__base__)}
    return [
        Key(key := f"trainer.{f.name}", algorithm.values.get(key, f.default), texts.get(f.name, ""), f.type)
        for f in dataclasses.fields(arguments)
        if f.name in texts or f.name not in inherited
    ]
