"""Past a limit there is a quick refusal. Below it, memory doesn't grow with a file or a log."""

import gzip
import json
import os
import re
import tempfile
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import psutil
import pyarrow as pa
import pytest
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from exp.config import limits
from exp.config.parts import training_settings
from exp.data import digests, prepare, store
from exp.data.files import text
from exp.data.files.json_rows import json_rows
from exp.data.files.locations import file_table
from exp.data.named import squad
from exp.data.rows import BadRow
from exp.errors import UserError
from exp.report import charts
from exp.report.page import render
from exp.report.runs import RunResults
from exp.report.tables import RunComparison
from exp.runs.files import write_json, write_rows
from exp.runs.folder import RunFolder
from exp.tasks import task_checks
from harness import ROOT, complete, compose
from loading import prepared, records, splits, write

TOO_LARGE = {
    "trainer.num_generations=1000000 trainer.per_device_train_batch_size=1000": "num_generations=1000000 is .* 10,000",
    "algo=ppo trainer.num_generations=1e6": "num_generations=1000000.0 is",
    "trainer.per_device_train_batch_size=8000 trainer.gradient_accumulation_steps=8000": "batch of 64000000",
    "scale=full trainer.generation_batch_size=8000000": "generation_batch_size=8000000 is",
    "algo=sft trainer.per_device_train_batch_size=1000000": "batch_size=1000000 is",
    "algo=eval eval.samples=1000000": "eval.samples=1000000 is",
    "algo=pairs algo.samples=1000000": "algo.samples=1000000 is",
    "algo=ric algo.round_samples=1000000000": "round_samples=1000000000 is",
    "reward=[sentiment,length,accuracy] eval.grid=1000": "eval.grid makes 500,500 preferences",
    "env=guess env.max_turns=1000000": "max_turns=1000000 is",
    "dataset=episodes dataset.size=1000000000": "dataset.size=1000000000 is",
    "dataset=reasoning_gym dataset.eval_size=1000000000": "eval_size=1000000000 is",
    "hardware.processes=100000": "processes=100000 is",
}


@pytest.mark.parametrize("overrides", TOO_LARGE)
def test_a_size_that_no_run_has_is_refused_by_name(overrides):
    with pytest.raises(UserError, match=TOO_LARGE[overrides]) as refusal:
        complete("hardware=cpu", *overrides.split())
    assert "over the limit of" in str(refusal.value)


def test_the_sizes_of_large_real_runs_pass(small):
    sizes = ["num_generations=512", "per_device_train_batch_size=64", "gradient_accumulation_steps=1024"]
    config = complete(*small, *(f"trainer.{size}" for size in sizes), "eval.samples=10000", "dataset.size=500000000")
    assert config.trainer["num_generations"] == 512
    limits.check_limits(compose("algo._target_=mine.Algorithm", "algo.samples=1000000"))


def test_an_evaluation_too_large_to_hold_is_refused(cli, small, monkeypatch):
    monkeypatch.setattr(task_checks, "MOST_IN_AN_EVALUATION", 15)
    assert "16 replies (8 prompts x eval.samples=2) is over the limit" in cli(*small, "dry_run=true").err
    greedy = compose("eval.temperature=0", "eval.samples=2")
    task_checks.check_evaluation_size(greedy, training_settings(greedy)[0], 8)


@pytest.mark.parametrize("setting", ["samples=1000000", "max_new_tokens=100000000", "size=100000000"])
def test_a_size_of_a_named_set_is_refused_by_its_own_key(setting):
    with pytest.raises(UserError, match=rf"^eval\.sets\.a\.{setting} is over the limit"):
        complete("eval.sets.a.dataset=reasoning_gym", f"eval.sets.a.{setting}")


def test_the_manual_states_every_limit():
    lines = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8").splitlines()
    for table in (limits.LIMITS, *limits.LIMITS_OF_TARGETS.values()):
        for key, limit in table.items():
            assert any(f"`{key}`" in line and re.search(rf" {limit:,}[. ]", line) for line in lines), key


def peak_bytes(work):
    """Of Python's own objects."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def with_row_limit(characters, work):
    with patch.multiple("exp.data.files.json_rows", LARGEST_ROW=characters, _AHEAD=characters + 64):
        return work()


def outcome(path):
    rows = []
    try:
        for place, values in json_rows(path):
            rows.append((place, "bad" if isinstance(values, BadRow) else json.dumps(values)))
    except UserError as error:
        return rows, str(error)
    return rows, None


def test_a_json_list_is_not_held_whole(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"prompt": "a" * 5000}] * 1000 + [{"prompt": "a" * 5_000_000}, {"prompt": "b"}]))
    kinds = []
    peak = with_row_limit(10_000, lambda: peak_bytes(lambda: kinds.extend(type(r.values) for r in json_rows(path))))
    assert kinds == [dict] * 1000 + [BadRow, dict]
    assert peak < path.stat().st_size / 10


SCALARS = st.none() | st.booleans() | st.integers(-(10**30), 10**30) | st.floats() | st.text('a\\"]}{[,é\ud83d\n')
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text("a]"), inner), max_leaves=12)


@settings(max_examples=40)
@given(st.lists(VALUES, min_size=8, max_size=20), st.sampled_from([None, 1]), st.integers(10, 80))
def test_rows_are_the_same_wherever_the_window_ends(values, indent, limit):
    texts = [json.dumps(value, indent=indent) for value in values]
    lines = [2 + sum(earlier.count("\n") + 1 for earlier in texts[:number]) for number in range(len(texts))]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "a.json").write_text("[\n" + ",\n".join(texts) + "]")
        expected = [
            (f"{path}, line {line} (row {number})", "bad" if len(written) > limit else json.dumps(value))
            for number, (line, written, value) in enumerate(zip(lines, texts, values, strict=True), 1)
        ]
        assert with_row_limit(limit, lambda: outcome(path)) == (expected, None)


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        (b'{"prompt":\n b}]', "line 103: this is not valid JSON"),
        (b'{"prompt": "a', "line 102: this is not valid JSON (Unterminated string"),
        (b'{"a": 1,\n"a": 2}]', "line 102: the key 'a' is there twice"),
        (b'{"a": 1},\n', "ends before its list does, at line 103"),
        (b'{"a": "' + b"a" * 500, "ends before its list does, at line 102"),
        (b"]" + b"\n" * 500 + b"[]", "has more after its list, at line 102"),
        (b'\n{"prompt": "caf\xe9"}]', "line 103 is not UTF-8"),
    ],
    ids=range(7),
)
def test_a_fault_far_into_a_list_is_reported_with_its_line(tmp_path, end, expected):
    (path := tmp_path / "a.json").write_bytes(b"[\n" + b'{"prompt": "a"},\n' * 100 + end)
    assert expected in with_row_limit(50, lambda: outcome(path))[1]


def test_a_parquet_file_with_one_row_group_is_not_held_whole(tmp_path):
    path = tmp_path / "a.parquet"
    table = pa.table({"prompt": [os.urandom(10_000).hex() for _ in range(1500)]})
    parquet.write_table(table, path, write_batch_size=8)
    before = pa.total_allocated_bytes()

    def held():
        return max(pa.total_allocated_bytes() - before for _ in file_table(path, ()).rows())

    assert max(held(), peak_bytes(held)) < path.stat().st_size / 3


def test_long_rows_are_prepared_a_few_at_a_time_and_not_kept_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "_BYTES_AT_ONCE", 500_000)
    monkeypatch.setattr(store, "_MOST_HELD", 2**20)
    path = write(tmp_path / "a.jsonl", [{"prompt": f"a {n}", "notes": "a" * 100_000} for n in range(300)])
    made = []
    assert peak_bytes(lambda: made.append(prepared(path))) < path.stat().st_size / 3
    before = psutil.Process().memory_info().shared
    assert sum(len(record["notes"]) for record in made[0].records) == 30_000_000
    assert psutil.Process().memory_info().shared - before < path.stat().st_size / 2


def test_a_file_that_unpacks_beyond_any_text_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "FREELY_UNPACKED", 100_000)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b" " * 30_000_000))
    with pytest.raises(UserError, match=r"a.jsonl.gz unpacks to over 500 times its size"):
        records(tmp_path / "a.jsonl.gz", skip_bad_rows=True)
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress("".join(f"a day {n}\n" for n in range(20_000)).encode()))
    assert len(list(file_table(tmp_path / "b.txt.gz", ()).rows())) == 20_000


def test_rows_that_each_have_keys_of_their_own_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MOST_COLUMNS", 20)
    with pytest.raises(UserError, match=r"a.jsonl, line 30, the rows have 31 different keys, over the limit of 20"):
        records(write(tmp_path / "a.jsonl", [{"prompt": "a", f"key{n}": 1} for n in range(30)]))


@pytest.mark.parametrize(("limit", "name"), [("LARGEST_FILE", "a.json"), ("MOST_QUESTIONS", "a.jsonl")])
def test_squad_which_is_held_whole_has_limits(tmp_path, monkeypatch, limit, name):
    monkeypatch.setattr(squad, limit, 2)
    row = {"question": "a", "context": "b", "answers": {"text": ["b"], "answer_start": [0]}}
    with pytest.raises(UserError, match=r"over 2 .*the limit for dataset=squad"):
        splits("exp.data.named.squad.load_squad", path=write(tmp_path / name, [row] * 3))


def test_hashing_and_reading_count_as_progress_even_where_no_row_is_kept(tmp_path, monkeypatch):
    calls = []
    for module in (prepare, digests):
        monkeypatch.setattr(module, "made_progress", lambda module=module: calls.append(module))
    prepared(write(tmp_path / "a.jsonl", [{"prompt": "a"}, *[{}] * 9]), skip_bad_rows=True)
    assert calls == [digests] + [prepare] * 10


def test_waiting_for_another_jobs_preparation_is_progress_only_while_its_files_grow(tmp_path, monkeypatch):
    holder, waiter, calls, looks = FileLock(tmp_path / "lock"), FileLock(tmp_path / "lock"), [], []
    acquire = waiter.acquire

    def look(timeout):
        looks.append(timeout)
        (tmp_path / "records").write_text("a" * min(len(looks), 2))
        if len(looks) == 6:
            holder.release()
        return acquire(timeout=0)

    monkeypatch.setattr(store, "made_progress", lambda: calls.append(len(looks)))
    monkeypatch.setattr(waiter, "acquire", look)
    holder.acquire()
    with store._acquired(waiter, tmp_path):
        assert calls == [1, 2]


def test_a_report_holds_neither_logs_nor_replies(tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "_svg", lambda axes: "")
    config = {"format_version": 1, "algo": {"_target_": "exp.algos.grpo.GRPO"}, "reward": {"a": {"weight": 1.0}}}
    folders = [RunFolder(tmp_path / str(seed)) for seed in range(4)]
    reply = {"prompt": "a", "completion": "a" * 20_000, "stop": "length", "rewards": {"a": 1}, "reward": 1}
    for seed, folder in enumerate(folders):
        (folder.path / "evals").mkdir(parents=True)
        write_json(folder.config_file, {**config, "seed": seed})
        write_rows(folder.metrics, ({"step": n + 1, "reward": n, "m" * 20_000: 1} for n in range(120)))
        write_rows(folder.evaluation_file("after"), ({"prompt_id": n, **reply} for n in range(120)))

    def report():
        comparison = RunComparison.of([RunResults.read(folder, "finished") for folder in folders], None, None)
        assert comparison.rows[0]["scores"]["reward"]["after"]["n"] == 120
        return render(comparison), comparison

    run = report()[1].groups[0].runs[0]  # which also imports what it needs
    lines = charts._lines(run, {"reward": ("step", "reward")}, ())
    assert lines["reward"] == [(n + 1.5, n + 0.5) for n in range(0, 120, 2)]
    assert peak_bytes(report) < 4_000_000  # of 19 MB


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize("content", [ALIASES, "a: &a [*a]", " " * 10_000_001], ids=["aliases", "a circle", "data"])
def test_import_refuses_what_is_too_large_for_a_config(exp, tmp_path, content):
    (tmp_path / "a.yaml").write_text(content)
    result = exp("import", "a.yaml")
    assert result.status == 2
    assert "a.yaml is over the limit of" in result.err
