"""`exp ls`, `exp clean`, and what they read."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from exp.config.schema import seconds_of
from exp.launch.claim import locking_folder
from exp.runs.files import last_row
from exp.runs.folder import RunFolder


def made_run(path, status, **fields):
    folder = RunFolder(path)
    for part in (folder.checkpoints / "checkpoint-2", folder.final_model, folder.logs):
        part.mkdir(parents=True)
    (folder.checkpoints / "checkpoint-2" / "weights").write_bytes(bytes(300_000))
    folder.update_record(status, steps=10, **fields)
    folder.metrics.write_text('{"step": 1, "reward": 0.1}\n{"step": 2, "reward": 0.25}\n{"step": 3, "rew')
    return folder


def test_ls_shows_true_statuses(exp, tmp_path):
    alive, _, done, broken = (
        made_run(tmp_path / "outputs" / name, status)
        for name, status in {"a": "running", "b\x1b": "running", "s/2": "finished", "s/10": "failed"}.items()
    )
    done.update_evaluation(before={"reward": {"mean": 0.1}}, after={"reward": {"mean": 0.9}})
    (broken.path / "run.json").write_text("{")
    with locking_folder(alive):
        rows = [line.split() for line in exp("ls").out.splitlines()[1:]]
    assert rows == [
        ["outputs/a", "running", "2/10", "0.250", "-", "-"],
        ["outputs/b\\x1b", "interrupted", "2/10", "0.250", "-", "-"],
        ["outputs/s/2", "finished", "2/10", "0.250", "0.100", "->", "0.900", "-"],
        ["outputs/s/10", "unreadable", "-", "-", "-", "-", "outputs/s/10/run.json", "is", "damaged:", *rows[3][9:]],
    ]


@pytest.mark.parametrize("options", [[], ["--sort", "score", "--where", "status=finished"]])
def test_ls_imports_nothing_large(tmp_path, options):
    made_run(tmp_path / "run", "finished")
    code = f"import sys; from exp.__main__ import main; main(['ls', '.', *{options}]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert "finished" in modules
    assert not {"torch", "hydra", "rich", "submitit", "numpy"} & set(modules)


def test_clean_shows_first_and_deletes_only_finished_runs_checkpoints(exp, tmp_path):
    done, stopped = (made_run(tmp_path / "outputs" / status, status) for status in ("finished", "interrupted"))
    shown = exp("clean").out
    assert "0.3 MB  outputs/finished/checkpoints" in shown and "interrupted" not in shown
    assert done.checkpoints.exists()
    assert "Freed 0.3 MB" in exp("clean", "--yes").out
    assert (done.checkpoints.exists(), done.final_model.exists(), stopped.checkpoints.exists()) == (False, True, True)


@pytest.mark.parametrize("command", ["ls", "resume", "cancel", "clean"])
def test_a_wrong_folder_is_named(exp, command):
    result = exp(command, "nowhere")
    assert (result.status, "nowhere" in result.err) == (2, True)


@given(st.lists(st.dictionaries(st.text(), st.integers()), max_size=5), st.integers(0, 8))
def test_the_last_row_ignores_a_line_that_was_cut(tmp_path_factory, rows, kept):
    path = tmp_path_factory.getbasetemp() / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 1}'[:kept])
    assert last_row(path) == (rows[-1] if rows else {})


@given(*[st.integers(0, 99)] * 4)
def test_time_limits_are_read_as_sbatch_reads_them(d, h, m, s):
    forms = {f"{m}": (0, 0, m, 0), f"{m}:{s}": (0, 0, m, s), f"{h}:{m}:{s}": (0, h, m, s)}
    forms |= {f"{d}-{h}": (d, h, 0, 0), f"{d}-{h}:{m}": (d, h, m, 0), f"{d}-{h}:{m:02}:{s}": (d, h, m, s)}
    for text, (days, hours, minutes, seconds) in forms.items():
        assert seconds_of(text) == ((days * 24 + hours) * 60 + minutes) * 60 + seconds
