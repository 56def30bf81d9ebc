"""`exp ls` and `exp.compare`, and the warnings and figures that a run leaves for them."""

import io
import json
import subprocess
import sys
import threading

import pytest
import yaml

import exp as api
from exp.runs.files import write_json, write_rows
from exp.runs.folder import RunFolder
from exp.runs.terminal import console
from exp.runs.warnings import ends_in_a_loop, evaluation_warnings, inherit_warnings, keep_warnings, warnings_of
from exp.tasks.scores import Evaluation
from harness import logged_steps, read


@pytest.fixture
def sweep(tmp_path):
    """Three finished runs, of which the best has a warning, a failed one, and a job that was refused."""
    for name, (rate, score) in enumerate([(1e-6, 0.2), (1e-5, 0.5), (1e-4, 0.9), (1e-3, None)]):
        folder = RunFolder(tmp_path / "outputs" / str(name))
        (folder.path / "evals").mkdir(parents=True)
        config = {"format_version": 2, "seed": 0, "name": str(name), "algo": {"_target_": "exp.algos.grpo.GRPO"}}
        folder.config_file.write_text(yaml.safe_dump(config | {"trainer": {"learning_rate": rate}}))
        write_json(folder.path / "trainer_defaults.json", {"epsilon": 0.2})
        error = None if score else "ValueError: the judge \x1b[2J is offline\n  at judge.py:3"
        folder.update_record("finished" if score else "failed", steps=2, error=error)
        write_rows(folder.metrics, [{"step": 1, "reward": 0.1, "loss": 1.0, "calls": 7.0, "eval/reward": 0.15}])
        folder.evaluation_file("step-1").touch()
        folder.update_evaluation(before={"reward": {"mean": 0.1}})
        if score:
            folder.update_evaluation(after={"reward": {"mean": score}, "metrics": {"words": {"mean": 1 / score}}})
            folder.update_evaluation(after=folder.read_evaluation()["after"] | {"rewards": {"a": {"mean": score}}})
    keep_warnings(RunFolder(tmp_path / "outputs/2"), ["95% of replies were cut. Raise it."])
    (tmp_path / "outputs/4").mkdir()
    RunFolder(tmp_path / "outputs/4").update_record("failed", error="Too low.", overrides=["trainer.learning_rate=-1"])


def test_ls_gives_a_row_for_each_run_and_python_the_same(exp, sweep):
    rows = json.loads(exp("ls", "--json").out)
    assert rows[2] == {
        **{"run": "outputs/2", "status": "finished", "error": None, "step": 1, "steps": 2, "job": None},
        **{"train_reward": 0.1, "measure": "reward", "score": 0.9, "score_before": 0.1},
        "scores": {"reward": 0.9, "reward_low": None, "reward_high": None, "rewards/a": 0.9, "words": 1 / 0.9},
        "metrics": {"calls": 7.0},
        "warnings": ["95% of replies were cut. Raise it."],
        "settings": {"trainer.learning_rate": 1e-4},
    }
    assert (rows[3]["score"], rows[3]["error"].endswith("at judge.py:3")) == (0.15, True)
    assert (rows[4]["error"], rows[4]["settings"]) == ("Too low.", {"trainer.learning_rate": -1})
    table = api.compare()
    assert list(table["settings/trainer.learning_rate"]) == [1e-6, 1e-5, 1e-4, 1e-3, -1]
    assert table.loc[table.score.idxmax(), ["run", "warnings"]].tolist() == [rows[2]["run"], rows[2]["warnings"]]
    assert list(api.compare("outputs/1", "outputs/0")["scores/words"]) == [2, 5]


def test_ls_says_why_a_run_failed_and_what_it_warned_of(exp, sweep):
    lines = exp("ls").out.splitlines()
    assert len(lines) == 6 and lines[3].endswith("warning: 95% of replies were cut")
    assert lines[4].endswith("ValueError: the judge \\x1b[2J is offline at judge.py:3")


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ("--sort score", "21034"),
        ("--sort score --reverse", "30124"),
        ("--sort words", "01234"),
        ("--sort trainer.learning_rate --where status=FAILED", "34"),
        ("--where score>0.2 --where warnings=0", "1"),
        ("--where trainer.learning_rate=1e-5", "1"),
        ("--where settings/trainer.learning_rate<=0.00001 --where algo=grpo", "01"),
        ("--where trainer.epsilon=0.2 --where name!=1", "023"),
        ("--where warnings~cut", "2"),
        ("--where error~judge", "3"),
        ("--where error=null --reverse", "210"),
        ("--where score>1", ""),
    ],
)
def test_ls_sorts_and_filters(exp, sweep, options, runs):
    assert "".join(row["run"][-1] for row in json.loads(exp("ls", "--json", *options.split()).out)) == runs
    assert "".join(line.split()[0][-1] for line in exp("ls", *options.split()).out.splitlines()[1:]) == runs


@pytest.mark.parametrize("key", ["score", "held-out"])
def test_sorting_scores_of_different_kinds_says_so(exp, sweep, tmp_path, key):
    assert not exp("ls", "--sort", key).err
    loss = {"reward": {"mean": -2}, "metrics": {"loss": {"mean": 2}}}
    RunFolder(tmp_path / "outputs/0").update_evaluation(after=loss)
    assert "different kinds (minus the loss, reward)" in exp("ls", "--sort", key).err


@pytest.mark.parametrize(
    ("options", "message"),
    [("--sort scor", "Did you mean score?"), ("--where score", "in quotes"), ("--where score>high", "needs a number")],
)
def test_a_wrong_key_or_condition_is_refused(exp, sweep, options, message):
    result = exp("ls", *options.split())
    assert (result.status, message in result.err, result.out) == (2, True, "")


def test_compare_needs_no_torch_and_takes_an_empty_folder(tmp_path):
    code = "import sys, exp; table = exp.compare('.'); print(len(table), 'score' in table, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split() == [
        "0",
        "True",
        "False",
    ]


def test_a_run_keeps_its_warnings_and_defaults_and_a_new_start_forgets_them(run, cli, small, exp, tmp_path):
    failing = [*small, "reward.custom.function=user_rewards.raises", "run_dir=open"]
    assert cli(*failing).status == 1
    keep_warnings(
        RunFolder.at(run("trainer.max_completion_length=1", "+trainer.epsilon=0.3").with_name("open")), ["old"]
    )
    run("trainer.max_completion_length=40", name="open")
    cut, other = json.loads(exp("ls", "run", "open", "--json").out)
    assert ["were cut at trainer.max_completion_length=1" in text for text in cut["warnings"]] == [True]
    assert [row["step"] is None for row in read(tmp_path / "run/warnings.jsonl")] == [False]
    assert (other["warnings"], cut["scores"]["replies/cut"] > 0.8) == ([], True)
    assert (cut["settings"]["trainer.epsilon"], other["settings"]["trainer.epsilon"]) == (0.3, 0.2)


def test_a_warning_of_several_attempts_counts_once_and_a_branch_has_its_trunks(tmp_path):
    trunk, branch = RunFolder(tmp_path), RunFolder(tmp_path / "branch")
    branch.path.mkdir()
    keep_warnings(trunk, ["a limit is short"])
    for step, texts in [(0, ["91% of reward.a1"]), (2, ["a limit is short", "95% of reward.a1"]), (3, ["9% of a2"])]:
        write_rows(trunk.metrics, [{"step": step}])
        keep_warnings(trunk, texts)
    assert warnings_of(trunk, {}) == ["a limit is short", "91% of reward.a1", "9% of a2"]
    inherit_warnings(trunk, branch, 3)
    assert warnings_of(branch, {}) == ["91% of reward.a1"]


def test_no_key_is_kept_in_a_warning_or_listed(exp, sweep, tmp_path):
    url = "http://me:hunter2hunter2@127.0.0.1:1"
    keep_warnings(RunFolder(tmp_path / "outputs/0"), [f"{url} doesn't answer"])
    assert "hunter2" not in (tmp_path / "outputs/0/warnings.jsonl").read_text()
    record = {"status": "failed", "error": f"{url} is wrong", "overrides": [f"reward.a.url={url}"]}
    (tmp_path / "outputs/4/run.json").write_text(json.dumps(record))  # in the clear, as the first release saved it
    for options in ([], ["--json"]):
        listed = exp("ls", "--sort", "reward.a.url", *options).out
        assert "me:***@" in listed and "hunter2" not in listed


def test_a_record_that_cannot_be_opened_costs_one_row(exp, sweep, tmp_path):
    (record := tmp_path / "outputs/1/run.json").unlink()
    record.mkdir()
    assert [row["status"] for row in json.loads(exp("ls", "--json").out)][:3] == ["finished", "unreadable", "finished"]


@pytest.mark.parametrize(
    ("reply", "loops"),
    [
        ("Let me think. " + "The train was late, and I am sorry that it was. " * 6 + "The tra", True),
        ("".join(f"{n}. Add the eggs.\n" for n in range(1, 14)), True),
        ("!" * 30, True),
        ("好的，" * 12, True),  # noqa: RUF001
        ("She has 3 eggs. He has 4 eggs. Together they have 7 eggs, which they sell for 2 dollars each, so", False),
        ("no no no", False),
    ],
)
def test_a_loop_is_told_from_a_long_reply(reply, loops):
    assert ends_in_a_loop(reply) == loops


@pytest.mark.parametrize(
    ("before", "after", "warned"),
    [(1, '"Yes"', True), (1, " **Yes**", True), (1, "\u201cYes", True), (2, '"Yes"', False), (0, "<think>", False)],
)
def test_a_decoration_that_training_spread_is_warned_of(before, after, warned):
    def summary(count):
        rows = [{"prompt_id": n, "completion": after if n < count else "No", "stop": "end_token"} for n in range(10)]
        return Evaluation.of([row | {"reward": 0.0, "rewards": {}} for row in rows]).summary()

    warnings = list(evaluation_warnings({"before": summary(before), "after": summary(5)}))
    assert [text.partition(" with")[0] for text in warnings] == ["5 of 10 held-out replies open"] * warned


def checked(answers):
    """From pairs of the right answer and the model's."""
    rows = []
    for number, (expected, extracted) in enumerate(answers):
        score = float(expected.lower() == extracted.lower())
        row = {"prompt_id": number, "completion": extracted, "stop": "end_token", "reward": score}
        extra = {"acc/expected": expected, "acc/extracted": extracted}
        rows.append(row | {"rewards": {"acc": score}, "metrics": {"acc/exact": score}, "extra": extra})
    return Evaluation.of(rows)


def test_each_answer_of_a_small_set_has_its_accuracy_and_one_never_given_is_warned_of():
    pairs = [("A", "A")] * 4 + [("B", "b"), ("B", "A"), ("b", "(C) Rome")] + [("C", "A")] * 2 + [("D", "Dog")] * 3
    evaluation = checked(pairs)
    found = {answer: (each["mean"], each["n"], each["given"] * 12) for answer, each in evaluation.answers.items()}
    assert found == {"A": (1, 4, 7), "B": (pytest.approx(1 / 3), 3, 1), "C": (0, 2, 1), "D": (0, 3, 0)}
    assert evaluation.scalars()["eval/answers/A"] == 1
    (warning,) = evaluation_warnings({"after": evaluation.summary()})
    assert warning.startswith("the model never answers 'D', which 3 of 12 held-out prompts")
    (warning,) = evaluation_warnings({"after": {"sets": {"quiz": evaluation.summary()}}})
    assert warning.startswith("in the set quiz, the model never")
    assert not checked([(str(n // 2), "1") for n in range(30)]).answers  # sums, few of which are alike


def test_a_rare_answer_that_is_never_given_is_no_warning_and_markup_is_no_answer():
    evaluation = checked([("A", "A")] * 6 + [("C", "C"), ("C", "A"), ("A", r"\textbf{C}"), ("F", "A")])
    assert (evaluation.answers["C"]["given"], evaluation.answers["F"]["given"]) == (0.2, 0)
    assert not list(evaluation_warnings({"after": evaluation.summary()}))
    assert not checked([("A", "A")] * 5 + [("F", r"\textbf{Z}")]).answers["F"]["given"]


def test_a_run_shows_each_answer_and_the_loss_of_the_step_that_it_names(cli, exp, policy, tmp_path):
    rows = [{"prompt": f"{'the ' * (n % 7)}{'a ' * (n // 7)}day", "completion": "good"} for n in range(42)]
    write_rows(tmp_path / "rows.jsonl", [row | {"answer": ["good", "bad"][n % 2]} for n, row in enumerate(rows)])
    settings = [
        "hardware=cpu",
        f"model.path={policy}",
        "model.lora=null",
        "algo=sft",
        "dataset=file",
        "reward=accuracy",
    ]
    settings += ["dataset.path=rows.jsonl", "dataset.eval_size=12", "eval.temperature=0", "trainer.max_steps=12"]
    result = cli(*settings, "trainer.max_completion_length=4", "trainer.learning_rate=0.03", "run_dir=run")
    assert result.status == 0, result.err
    steps = logged_steps(tmp_path / "run")
    assert all(f"step {row['step']}/12  loss {row['loss']:.3f}" in result.out for row in (steps[0], steps[-1]))
    answers = read(tmp_path / "run/eval.json")["after"]["answers"]
    assert {name: (each["mean"], each["given"]) for name, each in answers.items()} == {"bad": (0, 0), "good": (1, 1)}
    for text in (result.out, exp("report", "run").out, (tmp_path / "report.html").read_text().replace("&#39;", "'")):
        assert "Accuracy for each answer" in text and "never answers 'bad'" in text


def test_a_long_evaluation_says_how_far_it_is(monkeypatch):
    printed, lines = threading.Event(), []

    def note(_, new):
        lines.extend(text for _, text in new)
        if "25%" in lines[-1]:
            printed.set()

    monkeypatch.setattr(console, "print_labelled", note)
    with console.showing_progress(console.new_console(io.StringIO()), "8 replies", 8) as advance:
        advance()
    assert not lines
    monkeypatch.setattr(console, "_SECONDS_OF_SILENCE", 0.01)
    monkeypatch.setattr(console, "seconds_without_progress", lambda: 0)
    with console.showing_progress(console.new_console(io.StringIO()), "8 replies", 8) as advance:
        advance(), advance()
        assert printed.wait(60)
    assert lines[-1].startswith("25% of 8 replies after") and lines[-1].endswith("left")
