"""Each tracker for real, offline or on a store in the run's folder."""

import json
import socket
import sqlite3
import struct
import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec

import pytest

from exp.runs.record import RunRecord
from exp.runs.recorder import Recorder
from harness import board, read

NAMES = ("reward", "eval/reward")


def from_wandb(folder):
    """Its log is LevelDB's: blocks of 32 KiB, in which each piece of a record has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    records, pieces = [], b""
    for file in sorted(folder.glob("tracker/wandb/wandb/offline-run-*/run-*.wandb")):
        content, place = file.read_bytes(), 7
        while place + 7 <= len(content):
            _, size, kind = struct.unpack_from("<IHB", content, place)
            pieces, place = pieces + content[place + 7 : place + 7 + size], place + 7 + size
            place += -place % 2**15 if -place % 2**15 < 7 else 0
            if kind in (1, 4):
                records, pieces = [*records, Record.FromString(pieces)], b""
    histories = (record.history for record in records if record.HasField("history"))
    rows = [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in h.item} for h in histories]
    runs = [record.run for record in records if record.HasField("run")]
    return {
        "runs": {(run.run_id, run.run_group) for run in runs},
        "curves": {name: [(row["_step"], row[name]) for row in rows if name in row] for name in NAMES},
        "tables": len(list(folder.glob("tracker/wandb/wandb/offline-run-*/files/media/table/samples_*"))),
        "config": str(runs[0].config),
    }


def from_mlflow(folder):
    with closing(sqlite3.connect(folder / "tracker/mlflow/mlflow.db")) as store:
        curve = "select step, value from metrics where key = ? order by step"
        runs = "select r.run_uuid, t.value from runs r left join tags t on t.run_uuid = r.run_uuid and t.key = 'group'"
        return {
            "runs": set(store.execute(runs)),
            "curves": {name: list(store.execute(curve, [name])) for name in NAMES},
            "tables": len(list(folder.glob("tracker/mlflow/artifacts/*/artifacts/samples/*.json"))),
            "config": str(list(store.execute("select key, value from params"))),
        }


def from_trackio(folder):
    with closing(sqlite3.connect(folder / "tracker/trackio/exp.db")) as store:
        rows = [(step, json.loads(row)) for step, row in store.execute("select step, metrics from metrics order by id")]
        config = json.loads(store.execute("select config from configs").fetchone()[0])
        return {
            "runs": {(run, config.get("_Group")) for (run,) in store.execute("select run_id from metrics")},
            "curves": {name: [(step, row[name]) for step, row in rows if name in row] for name in NAMES},
            "tables": sum("samples" in row for _, row in rows),
            "config": str(config),
        }


READERS = {"wandb": from_wandb, "mlflow": from_mlflow, "trackio": from_trackio}
installed = pytest.mark.skipif(not all(map(find_spec, READERS)), reason="make test-slow installs the trackers")


def curves(folder):
    rows = read(folder / "metrics.jsonl")
    return {name: [(row["step"], row[name]) for row in rows if row.get(name) is not None] for name in NAMES}


@installed
@pytest.mark.slow
@pytest.mark.parametrize("name", READERS)
def test_a_stopped_and_resumed_run_is_one_curve(cli, exp, small, tmp_path, monkeypatch, name):
    settings = [*small, "reward.custom.function=user_rewards.interrupts", "trainer.max_steps=5", "eval.every=3"]
    settings += [f"tracker={name}", *(["tracker.offline=true"] if name == "wandb" else [])]
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep/sweep.json").write_text("{}")
    monkeypatch.setenv("INTERRUPT_AFTER", "4")  # with no checkpoint, so that four logged steps are taken again
    assert cli(*settings, "trainer.save_steps=0", "checkpoint.keep_best=false", "run_dir=sweep/0").status == 75
    monkeypatch.delenv("INTERRUPT_AFTER")
    resumed, folder = exp("resume", "sweep/0"), tmp_path / "sweep/0"
    assert (resumed.status, name in resumed.out) == (0, False), (folder / "logs/tracker.log").read_text()
    found = READERS[name](folder)
    assert [group for _, group in found["runs"]] == ["sweep"]
    assert found["curves"] == curves(folder)
    assert [step for step, _ in found["curves"]["eval/reward"]] == [0, 3, 5]
    assert (found["tables"], "user_rewards.interrupts" in found["config"]) == (5, True)
    assert [path.name for path in tmp_path.iterdir()] == ["sweep"]


@installed
@pytest.mark.slow
def test_an_outage_stops_nothing_and_is_made_up_for(cli, small, tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # and never listens
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        result = cli(*small, "tracker=mlflow", "run_dir=run")
    assert (result.status, "To send them: exp track run" in result.out) == (0, True), result.out
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    subprocess.run([sys.executable, "-m", "exp", "track", "run"], check=True)
    assert from_mlflow(tmp_path / "run")["curves"] == curves(tmp_path / "run")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'shared.db'}")
    subprocess.run([sys.executable, "-m", "exp", "track", "run"], check=True)
    with closing(sqlite3.connect(tmp_path / "shared.db")) as store:
        assert store.execute("select step from metrics where key = 'reward'").fetchall() == [(1,), (2,), (3,)]


@installed
@pytest.mark.slow
def test_mlflow_gets_every_step_whatever_its_names_and_its_store_of_files(tmp_path):
    (tmp_path / "artifacts").touch()  # so no file can be stored
    names = ["a//b", "/a", "a/", "a/./b", "../a", "x" * 300 + "1", "x" * 300 + "2", "reward"]
    program = f"""from pathlib import Path
from exp.config.schema import TrackerConfig
from exp.runs.trackers.mirror import MLflow, TrackedRun
client = MLflow(TrackedRun("id", "run", None, dict.fromkeys({names}, 1), Path.cwd()), TrackerConfig(name="mlflow"))
for step in (1, 2):
    client.log(step, dict.fromkeys({names}, 0.5), [dict(prompt="a", completion="b", rewards=1)])
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        assert list(store.execute("select count(distinct key) from metrics group by step")) == [(len(names),)] * 2
        assert list(store.execute("select count(*) from tags where key = 'missing_artifacts'")) == [(1,)]


def test_a_missing_package_or_choice_is_refused(cli, small, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in cli(*small, "tracker=wandb").err
    assert "no tracker is chosen" in cli(*small, "tracker.project=mine").err


def test_report_to_gets_the_evaluations(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "theirs/tensorboard"))
    folder = run("trainer.report_to=tensorboard", "eval.every=2")
    events = board(tmp_path / "theirs")
    heard = [(step, value) for step, name, value, _ in events if name == "eval/reward"]
    assert heard == [(step, pytest.approx(value)) for step, value in curves(folder)["eval/reward"]]
    assert ([step for step, _ in heard], sum(name == "train/reward" for _, name, *_ in events)) == ([0, 2, 3], 3)


@pytest.mark.parametrize(
    ("settings", "variables", "ending"),
    [
        ([], {}, "finished"),
        (["reward.custom.function=user_rewards.signals"], {"SIGNAL": "SIGUSR2"}, "paused"),
        (["reward.custom.function=user_rewards.signals"], {"SIGNAL": "SIGINT"}, "interrupted"),
        (["reward.custom.function=user_rewards.constant"], {}, "failed"),
    ],
)
def test_the_tracker_is_told_how_an_attempt_ended(cli, small, monkeypatch, settings, variables, ending):
    told = []
    monkeypatch.setattr(Recorder, "close", lambda _, ending=None: told.append(ending))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    cli(*small, "trainer.max_steps=4", *settings, "run_dir=run")
    assert told == [ending]


@pytest.mark.skipif(not find_spec("mlflow"), reason="make test-slow installs the trackers")
@pytest.mark.slow
def test_a_job_that_a_search_pauses_is_not_killed(cli, small, tmp_path, monkeypatch):
    monkeypatch.setattr(RunRecord, "step_to_pause_at", lambda *_: 2)
    cli(*small, "tracker=mlflow", "run_dir=run")
    with closing(sqlite3.connect(tmp_path / "run/tracker/mlflow/mlflow.db")) as store:
        found = store.execute("select status, value from runs join tags using (run_uuid) where key = 'exp_status'")
        assert found.fetchall() == [("FINISHED", "paused")]
