"""What could be imported from commit 4b9f407 still can, from the same module."""

import importlib
from pathlib import Path

import pytest

GONE = {"exp.algos.trl_bridge.update:PackedUpdate"}


def test_every_public_name_is_where_it_was():
    _, *lines = (Path(__file__).parent / "released" / "public_names.txt").read_text(encoding="utf-8").splitlines()
    wanted = {module: names for module, *names in map(str.split, lines)}
    modules = {module: importlib.import_module(module) for module in wanted}
    kept = [(module, name) for module, names in wanted.items() for name in names if f"{module}:{name}" not in GONE]
    assert len(kept) > 600
    assert not [f"{module}:{name}" for module, name in kept if not hasattr(modules[module], name)]


def test_a_name_without_a_successor_says_what_to_use():
    with pytest.raises(ImportError, match=r"PackedUpdate is gone.*algo\.loss"):
        from exp.algos.trl_bridge.update import PackedUpdate  # noqa: F401
