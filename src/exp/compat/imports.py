"""Keep the names in `moved.py` importable, without a trace in the modules that had them."""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import ModuleType
from typing import Any

from exp.compat.moved import ARGUMENTS, ATTRIBUTES, MODULES, NAMES, REMOVED

_CHANGED = {name.partition(":")[0] for name in (*NAMES, *REMOVED, *ATTRIBUTES, *ARGUMENTS)}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _OldModule(), is_package=any(old.startswith(f"{name}.") for old in MODULES))  # type: ignore[arg-type]
        if name in _CHANGED and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _WithOldNames(name, spec.origin)
            return spec
        return None


class _OldModule:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_find, module.__name__)


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = functools.partial(_find, module.__name__)
        for place, renamed in ATTRIBUTES.items():
            if place.startswith(f"{module.__name__}:"):
                _add_old_attributes(getattr(module, place.partition(":")[2]), renamed)
        for place, renamed in ARGUMENTS.items():
            home, _, name = place.partition(":")
            if home == module.__name__:
                setattr(module, name, _taking_old_arguments(getattr(module, name), renamed))


def _find(module: str, name: str) -> Any:
    if place := NAMES.get(f"{module}:{name}"):
        return pkgutil.resolve_name(place)
    if advice := REMOVED.get(f"{module}:{name}"):
        raise ImportError(f"{module}.{name} is gone. {advice}")  # `from ... import` would hide an AttributeError's text
    homes = [importlib.import_module(home) for home in MODULES.get(module, ()) if not name.startswith("__")]
    for home in (home for home in homes if hasattr(home, name)):
        return getattr(home, name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _add_old_attributes(owner: Any, renamed: dict[str, str]) -> None:
    for old, new in renamed.items():
        setattr(owner, old, property(attrgetter(new)))
    owner.__init__ = _taking_old_arguments(owner.__init__, renamed)


def _taking_old_arguments(function: Callable[..., Any], renamed: dict[str, str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*arguments: Any, **named: Any) -> Any:
        return function(*arguments, **{renamed.get(name, name): value for name, value in named.items()})

    return wrapper
