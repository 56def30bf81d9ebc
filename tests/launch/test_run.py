"""Whole runs, in one process."""

import io
import json

import pytest
import yaml
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tiny
from exp.runs.terminal.console import TrainingProgress, print_labelled
from harness import assert_same_weights, logged_steps, read


def board(folder):
    return EventAccumulator(str(folder / "tensorboard"), size_guidance={"tensors": 0}).Reload()


def test_a_tiny_models_reward_rises(run):
    folder = run(
        "reward.custom.function=user_rewards.good_words",
        "trainer.max_steps=30",
        "trainer.learning_rate=0.01",
        "model.lora=null",
    )
    result = read(folder / "eval.json")
    assert result["after"]["reward"]["low"] > result["before"]["reward"]["high"] + 0.5


def test_the_run_folder_keeps_the_contract(run, tmp_path):
    classifier = tiny.save(tmp_path / "classifier", tiny.classifier())
    folder = run("reward=[rm,custom]", f"reward.rm.path={classifier}", "reward.custom.weight=0.5")
    assert {path.name for path in folder.iterdir()} == {
        *("config.yaml", "run.json", "metrics.jsonl", "samples.jsonl", "eval.json", "compute.json", "inputs.json"),
        *("trained_questions.npy", "trainer_defaults.json"),
        *("evals", "tensorboard", "final_model", "logs", "checkpoints", "signature.json"),
    }
    record = read(folder / "run.json")
    assert (record["format_version"], record["status"]) == (2, "finished")
    assert {"command", "git_commit", "packages", "hardware", "job_id"} <= record.keys()
    assert yaml.safe_load((folder / "config.yaml").read_text())["format_version"] == 2

    metrics, samples = logged_steps(folder), read(folder / "samples.jsonl")
    assert [row["step"] for row in metrics] == [1, 2, 3]
    assert set(samples[0]) == set(
        "step prompt completion stop rewards prompt_id group reward advantage policy_step".split()
    )
    totals = [row["rewards"]["rm"] + 0.5 * row["rewards"]["custom"] for row in samples if row["step"] == 2]
    assert metrics[1]["reward"] == pytest.approx(sum(totals) / 8, abs=1e-6)

    result = read(folder / "eval.json")
    assert result.keys() == {"before", "after", "fingerprint"}
    assert result["after"]["rewards"]["rm"].keys() == {"mean", "low", "high", "n"}
    held_out = {row["prompt"] for row in read(folder / "evals" / "after.jsonl")}
    assert len(held_out) == result["after"]["reward"]["n"] == 8
    assert not held_out & {row["prompt"] for row in samples}

    tags = board(folder).Tags()
    wanted = {
        "reward",
        "rewards/rm/mean",
        "kl",
        "entropy",
        "completions/mean_length",
        "tokens_per_second",
        "eval/reward",
    }
    assert wanted <= set(tags["scalars"])
    assert tags["tensors"] == ["samples/text_summary"]


def test_the_terminal_gets_the_plan_and_the_result_and_the_log_gets_the_noise(cli, small, tmp_path):
    result = cli(*small, "reward.custom.function=user_rewards.noisy", "model.lora.dropout=0.1")
    (folder,) = (tmp_path / "outputs").iterdir()
    for expected in (folder.name, "parameters trainable", "2 prompts x 4 samples", "dropout is off", "ETA", "before"):
        assert expected in result.out
    assert "chatter" not in result.out + result.err
    assert "chatter from C" in (folder / "logs" / "rank0.log").read_text()


def test_a_saved_config_runs_again_to_the_same_result(run, cli, tmp_path):
    first = run("seed=5", "name=a.b")
    assert cli("--config-path", first, "run_dir=again").status == 0
    assert_same_weights(first, tmp_path / "again")
    assert (
        cli("--config-path", first, "run_dir=other", "model.lora=null", "trainer.max_completion_length=3").status == 0
    )
    other = yaml.safe_load((tmp_path / "other" / "config.yaml").read_text())
    assert (other["seed"], other["trainer"]["learning_rate"], other["eval"]["max_new_tokens"]) == (5, 1e-6, 3)


def test_users_add_rewards_and_datasets_outside_the_checkout(cli, policy, tmp_path):
    (tmp_path / "my_parts.py").write_text(
        "def numbers(count: int = 3):\n"
        "    return [{'prompt': 'a ' * n + 'day', 'answer': n} for n in range(count)]\n"
        "class Scaled:\n"
        "    def __init__(self, factor: float):\n        self.factor = factor\n"
        "    def __call__(self, answer, **kwargs):\n        return [self.factor * n for n in answer]\n"
    )
    files = {"dataset/numbers": "_target_: my_parts.numbers", "reward/scaled": "scaled: {_target_: my_parts.Scaled}"}
    for name, text in files.items():
        (tmp_path / "conf" / name).parent.mkdir(parents=True)
        (tmp_path / "conf" / f"{name}.yaml").write_text(text)
    choices = ["dataset=numbers", "dataset.count=4", "dataset.eval_size=4", "reward=scaled", "reward.scaled.factor=2"]
    assert cli("algo=eval", "--config-dir", "conf", f"model.path={policy}", *choices, "run_dir=run").status == 0
    assert read(tmp_path / "run" / "eval.json")["after"]["reward"]["mean"] == 2 * (0 + 1 + 2 + 3) / 4


def test_chat_messages_train(run, tmp_path):
    rows = [{"prompt": [{"role": "system", "content": "so"}, {"role": "user", "content": p}]} for p in tiny.PROMPTS]
    (tmp_path / "chat.json").write_text(json.dumps(rows))
    folder = run("dataset.path=chat.json", "reward.custom.function=user_rewards.good_words")
    assert read(folder / "samples.jsonl")[0]["prompt"][0] == {"role": "system", "content": "so"}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["reward.custom.function=user_rewards.needs_answer"], "'answer', which is not a column"),
        (["reward.custom.function=user_rewards.too_few"], "reward.custom returned 1 values"),
        (["reward.custom.function=user_rewards.constant", "reward.custom.kwargs.value=null"], "scored none"),
        (["dataset.size=1", "trainer.gradient_accumulation_steps=2"], "A batch takes 2 prompts"),
        (["trainer.max_completion_length=128"], "leaves no room"),
        (["model.path=nobody/nothing"], "model.path: can't load nobody/nothing"),
    ],
)
def test_a_mistake_that_the_worker_finds_is_short_and_recorded(cli, small, tmp_path, overrides, expected):
    result = cli(*small, "run_dir=run", *overrides)
    assert (result.status, expected in result.err, "Traceback" in result.err) == (2, True, False), result.err
    assert not (tmp_path / "run").exists() or read(tmp_path / "run" / "run.json")["status"] == "failed"
    assert cli(*small, "run_dir=run", "algo=eval").status == 0  # the folder holds nothing worth protecting


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["model.lora=null", "trainer.num_iterations=2", "trainer.save_steps=1"],
        ["dataset.size=9", "trainer.steps_per_generation=3", "trainer.save_steps=1"],
    ],
    ids=["lora", "mid-generation", "short-epochs"],
)
def test_a_resumed_run_equals_an_uninterrupted_one(run, cli, small, tmp_path, monkeypatch, overrides):
    settings = ["reward.custom.function=user_rewards.interrupts", "dataset.size=8", "eval.every=3"]
    settings += ["trainer.max_steps=12", "trainer.save_steps=5", *overrides]
    whole = run(*settings, name="whole")
    monkeypatch.setenv("INTERRUPT_AFTER", "8")
    stopped = cli(*small, *settings, "run_dir=cut")
    assert (stopped.status, read(tmp_path / "cut" / "run.json")["status"]) == (75, "interrupted")
    assert "exp resume cut" in stopped.err
    (tmp_path / "cut" / "checkpoints" / "checkpoint-99").mkdir()  # a save that was cut off
    monkeypatch.delenv("INTERRUPT_AFTER")
    resumed = run(*settings, name="cut")
    assert_same_weights(resumed, whole)
    for name in ("samples.jsonl", "eval.json"):
        assert read(resumed / name) == read(whole / name)
    assert [row["step"] for row in logged_steps(resumed)] == list(range(1, 13))
    assert [event.step for event in board(resumed).Scalars("loss")] == list(range(1, 13))


def test_a_finished_run_is_kept_unless_more_steps_are_asked_for(run, cli, small):
    folder = run()
    written = (folder / "final_model" / "README.md").stat().st_mtime_ns
    assert "already finished" in cli(*small, "run_dir=run").out
    refusal = cli(*small, "run_dir=run", "seed=7")
    assert (refusal.status, "seed: 0 there, 7 now" in refusal.err) == (2, True)
    assert (folder / "final_model" / "README.md").stat().st_mtime_ns == written
    assert_same_weights(run("trainer.max_steps=5"), run("trainer.max_steps=5", name="at_once"))


def test_a_run_resumed_at_its_last_step_takes_no_more(run):
    run()
    folder = run("export.merge=true")
    assert [row["step"] for row in logged_steps(folder)] == [1, 2, 3]
    assert (folder / "final_model" / "model.safetensors").exists()


def test_a_folder_with_other_files_is_not_taken(cli, small, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert cli(*small, "run_dir=.").status == 2
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_models_text_cannot_steer_the_terminal():
    console = Console(file=io.StringIO(), markup=False)
    print_labelled(console, [("after", "\x1b[2J[red]x")])
    assert console.file.getvalue() == "after    \\x1b[2J[red]x\n"


def test_a_terminal_gets_a_bar():
    console = Console(file=io.StringIO(), force_terminal=True, width=100)
    progress = TrainingProgress(console, 0, 4)
    progress.update(2, "reward", 0.5)
    progress.close()
    assert all(part in console.file.getvalue() for part in ("━", "2/4", "reward 0.500  ETA"))
