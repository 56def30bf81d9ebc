"""What commit 4b9f407 saved still opens and resumes, and what it computed is still computed.

These tests use only what users touch, so a redesign must pass them as they are. The fixtures are in released/.
"""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from exp.config.rules import RULES
from exp.rollout.sampler import Sampler
from released import cases
from released.recording import (
    EXPECTED,
    PLACEHOLDER,
    assert_holds,
    fixed_rollouts,
    logs,
    read,
    unpack,
    update,
    weights_file,
)
from rig import serving_by

SLOW = {"grpo-zero3"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # a run adds its working directory
    unpack(tmp_path)


def move_to_todays_step(project):
    """Its RLOO subclassed a trainer that is gone. copied_rloo.py is `algos/rloo.py` as commit 183d3fb had it."""
    shutil.copy(Path(cases.__file__).with_name("copied_rloo.py"), project / "released_rloo.py")


def succeed(result):
    assert result.status == 0, result.out + result.err
    return result.out


def assert_as_released(run, name):
    expected = read(EXPECTED / f"{name}.json")
    if "update" in expected:
        mine, theirs = update(run), expected["update"]
        assert mine["norm"] == pytest.approx(theirs["norm"], rel=1e-4)
        difference = np.subtract(mine["projections"], theirs["projections"])
        assert np.linalg.norm(difference) <= 1e-4 * np.linalg.norm(theirs["projections"])
    if name in cases.STOPPED:
        mine, theirs = load_file(weights_file(run)), load_file(EXPECTED / f"{name}.safetensors")
        assert mine.keys() == theirs.keys()
        for key in theirs:  # one step moves a weight by up to 0.01
            np.testing.assert_allclose(mine[key], theirs[key], rtol=0, atol=1e-5, err_msg=key)
    found = logs(run)
    if (rows := expected["logs"].get("metrics.jsonl")) and rows[0]["step"]:  # the first evaluation has a row of its own
        found["metrics.jsonl"] = [row for row in found["metrics.jsonl"] if row["step"]]
    assert_holds(found, expected["logs"])


def assert_resumed(result, run):
    assert f"from step {cases.STOP_STEP}" in succeed(result)  # starting again could reach the same weights
    assert read(run / "run.json")["status"] == "finished"
    assert_as_released(run, run.name)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in cases.STOPPED]
)
def test_a_stopped_run_resumes(exp, tmp_path, name):
    unpack(tmp_path, name)
    move_to_todays_step(tmp_path)
    assert_resumed(exp("resume", f"runs/{name}"), tmp_path / "runs" / name)


@pytest.mark.parametrize("name", ["grpo-lora", "sft-marked", "grpo-tools"])
def test_a_stopped_run_resumes_by_its_first_command(cli, tmp_path, name):
    unpack(tmp_path, name)
    assert_resumed(cli(*cases.STOPPED[name], f"run_dir=runs/{name}"), tmp_path / "runs" / name)


def test_a_run_whose_code_has_not_been_moved_still_opens(exp, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "released_rloo", raising=False)
    unpack(tmp_path, "copied-rloo-stopped")
    assert "interrupted" in succeed(exp("ls", "runs")) and succeed(exp("samples", "runs/copied-rloo-stopped"))
    result = exp("resume", "runs/copied-rloo-stopped")
    assert (result.status, "there is no module exp.algos.arguments" in result.err) == (2, True), result.err
    assert (tmp_path / f"runs/copied-rloo-stopped/checkpoints/checkpoint-{cases.STOP_STEP}/complete.json").exists()


def test_a_stopped_run_is_refused_when_its_data_is_edited(exp, tmp_path):
    unpack(tmp_path, "sft-marked")
    data, run = tmp_path / "data/marked_messages.jsonl", tmp_path / "runs/sft-marked"
    data.write_text(data.read_text().replace("very good", "very bad"))
    result = exp("resume", run)
    assert (result.status, "rows have changed" in result.err) == (2, True), result.err
    assert (run / f"checkpoints/checkpoint-{cases.STOP_STEP}/complete.json").exists()


@pytest.fixture
def finished(tmp_path):
    """What the release's commands said about the finished run and the sweep."""
    unpack(tmp_path, "finished", "sweep")
    return json.loads((EXPECTED / "finished.json").read_text().replace(PLACEHOLDER, str(tmp_path)))


def test_runs_are_listed(exp, tmp_path, finished):
    unpack(tmp_path, "sft")
    rows = {line.split()[0]: line.split() for line in succeed(exp("ls", "runs")).splitlines()[1:]}
    assert rows.pop("runs/sft")[1:3] == ["interrupted", "2/5"]
    assert list(rows) == cases.FINISHED_RUNS
    for expected in finished["ls"]:
        assert rows[expected[0]][: len(expected)] == expected


def test_finished_runs_are_reported(exp, tmp_path, finished):
    succeed(exp("report", "runs", "--json", "report.json"))
    assert_holds(read(tmp_path / "report.json"), finished["report"])
    assert "learning_rate" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("folder", cases.FINISHED_RUNS)
def test_a_finished_run_generates(exp, finished, folder):
    assert [succeed(exp("generate", folder, question)) for question in cases.QUESTIONS] == finished["generate"][folder]


@pytest.mark.parametrize("folder", ["runs/finished", "runs/sweep"])
def test_a_finished_run_is_left_alone(exp, finished, folder):
    assert "already finished" in succeed(exp("resume", folder))


@pytest.mark.parametrize("name", cases.FROM_FINISHED)
def test_a_finished_run_serves_as_a_model(cli, tmp_path, finished, name):
    succeed(cli(*cases.FROM_FINISHED[name], "run_dir=run"))
    assert_as_released(tmp_path / "run", name)


@pytest.mark.parametrize("name", cases.LOSSES)
def test_losses_and_gradients_are_the_releases(cli, tmp_path, monkeypatch, name):
    monkeypatch.setattr(Sampler, "serving", serving_by(fixed_rollouts))
    succeed(cli("run_dir=run", *cases.LOSSES[name]))
    assert_as_released(tmp_path / "run", name)


@pytest.mark.parametrize("name", cases.PROGRAMS)
def test_a_users_program_gives_what_it_gave(cli, tmp_path, monkeypatch, name):
    if name == "environment":  # whose failed episodes the release still trained on, by its other reward
        monkeypatch.setitem(RULES, None, replace(RULES[None], skips_missing_scores=True))
    move_to_todays_step(tmp_path)
    succeed(cli("run_dir=run", *cases.PROGRAMS[name]))
    assert_as_released(tmp_path / "run", name)
