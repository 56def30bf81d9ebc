"""What could be imported from commit 4b9f407 still can, from the same module."""

import importlib
from pathlib import Path

import pytest

from exp.comparison.runs import Run
from exp.launch import torchrun
from exp.runs.folder import RunFolder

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


def test_a_renamed_method_keeps_its_old_name():
    run = Run.__new__(Run)
    run.rewards = {"length": {"weight": 2, "scale": 10}}
    assert run.yardstick("length") == {"scale": 10}


def test_a_renamed_argument_keeps_its_old_name(tmp_path, monkeypatch):
    def stop(**settings):
        raise InterruptedError(settings["rdzv_endpoint"])

    monkeypatch.setattr(torchrun, "LaunchConfig", stop)
    with pytest.raises(InterruptedError, match="localhost:1234"):
        torchrun.run_ranks(RunFolder(tmp_path), 1, meeting=torchrun.Meeting(2, 0, "localhost", 1234))
