"""Change an attribute or the environment for a while."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_INHERITED = object()


@contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if own is _INHERITED else setattr(owner, name, own)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """These and no others. Whatever is written to the environment meanwhile is undone too."""
    before, wanted = dict(os.environ), dict(variables)
    try:
        _set_environment(wanted)
        yield
    finally:
        _set_environment(before)


def _set_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
