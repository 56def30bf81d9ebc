"""`exp branch`"""

import json
import re
import shutil

import pytest
import torch

from exp.launch import branching
from exp.launch.command import Command
from exp.runs import checkpoints
from harness import assert_same_run, assert_same_weights, final_weights, logged_steps, read
from released.recording import unpack

TRUNK = [
    *("dataset.size=8", "trainer.max_steps=6", "trainer.save_steps=3", "trainer.learning_rate=0.01"),
    *("trainer.lr_scheduler_type=linear", "eval.every=2", "trainer.save_total_limit=5"),
]
MIDDLE = "trunk/checkpoints/checkpoint-3"


@pytest.fixture
def branch(exp, tmp_path):
    def call(*overrides, start=MIDDLE, name="branch"):
        result = exp("branch", start, f"run_dir={name}", *overrides)
        assert result.status == 0, result.out + result.err
        return tmp_path / name

    return call


@pytest.mark.parametrize(
    "overrides",
    [
        "export.weights=best",
        "algo=ppo trainer.adap_kl_ctrl=true trainer.horizon=10",
        "model.lora=null trainer.sync_ref_model=true trainer.ref_model_sync_steps=2 trainer.beta=1",
        pytest.param("hardware.processes=2 hardware/deepspeed=zero3 export.weights=best", marks=pytest.mark.slow),
    ],
)
def test_with_no_change_it_equals_the_trunk(run, branch, overrides):
    trunk = run(*TRUNK, *overrides.split(), name="trunk")
    assert_same_run(branch(), trunk)


@pytest.mark.parametrize(
    "overrides", ["", pytest.param("hardware.processes=2 hardware/deepspeed=zero2", marks=pytest.mark.slow)]
)
def test_a_new_learning_rate_takes_effect_at_once_and_on_the_schedule(run, branch, tmp_path, overrides):
    run(*TRUNK, *overrides.split(), name="trunk")
    rates = [row["learning_rate"] for row in logged_steps(branch("trainer.learning_rate=0.06"))]
    assert rates == pytest.approx([0.01, 0.01 * 5 / 6, 0.01 * 4 / 6, 0.03, 0.02, 0.01])
    still = branch("trainer.learning_rate=0", name="still")
    shutil.copytree(tmp_path / MIDDLE, tmp_path / "middle/final_model")
    assert_same_weights(still, tmp_path / "middle")


def test_it_resumes_after_the_trunk_is_gone(run, branch, exp, tmp_path, monkeypatch):
    run(*TRUNK, "reward.custom.function=user_rewards.interrupts", name="trunk")
    changes = ["trainer.learning_rate=0.03", "trainer.weight_decay=0.5"]
    whole = branch(*changes, name="whole")
    monkeypatch.setenv("INTERRUPT_AFTER", "3")
    assert exp("branch", MIDDLE, *changes, "run_dir=cut").status == 75
    monkeypatch.delenv("INTERRUPT_AFTER")
    assert "is a branch from step 3" in exp("branch", "trunk/checkpoints/checkpoint-6", *changes, "run_dir=cut").err
    shutil.rmtree(tmp_path / "trunk")
    assert exp("resume", "cut").status == 0
    assert_same_run(tmp_path / "cut", whole)
    saved = torch.load(whole / "checkpoints/checkpoint-6/optimizer.pt")
    assert saved["param_groups"][0]["weight_decay"] == 0.5


def test_another_seed_keeps_the_prompts_and_another_reward_is_evaluated_anew(run, branch, exp, tmp_path):
    trunk = run(*TRUNK, name="trunk")
    mine, theirs = (read(folder / "samples.jsonl") for folder in (branch("seed=5"), trunk))
    assert [row["prompt_id"] for row in mine] == [row["prompt_id"] for row in theirs]
    assert [row["completion"] for row in mine] != [row["completion"] for row in theirs]
    other = branch("reward=[length,finished]", "reward.finished.at_least=1", name="other")
    evaluation = read(other / "eval.json")
    assert list(evaluation["before"]["rewards"]) == list(evaluation["after"]["rewards"]) == ["length", "finished"]
    assert logged_steps(other)[2]["eval/reward"] == evaluation["before"]["reward"]["mean"]
    assert re.search(r"branch\W+trunk@3", exp("report", "trunk", "other").out)


def prune(trunk):
    checkpoints.prune(trunk / "checkpoints", keep_last=1, keep_best=False)


def before(monkeypatch, owner, name, action):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (action(), original(*arguments))[1])


@pytest.mark.parametrize(
    ("start", "saves_before", "step"),
    [("trunk", (Command, "execute"), 6), ("trunk", (branching, "check_branch"), 3), (MIDDLE, (Command, "execute"), 3)],
)
def test_a_trunk_may_save_and_prune_while_its_branch_starts(
    run, branch, tmp_path, monkeypatch, start, saves_before, step
):
    trunk = run(*TRUNK, "checkpoint.keep_best=false", name="trunk")
    newest, later = trunk / "checkpoints/checkpoint-6", tmp_path / "later"
    newest.rename(later)
    before(monkeypatch, *saves_before, lambda: (later.exists() and later.rename(newest), prune(trunk)))
    folder = branch("trainer.max_steps=7", start=start)
    assert read(folder / "run.json")["branch"]["step"] == step
    prune(trunk)
    assert [path.name for path in (trunk / "checkpoints").iterdir()] == ["checkpoint-6"]
    branch("trainer.max_steps=7", start="trunk")  # which finds it finished, wherever the trunk is by now


def test_multipliers_go_on_unless_their_own_reward_changes(run, branch):
    rewards = ["reward=[custom,length,finished]", "reward.length.at_least=100", "reward.custom.at_least=1000"]
    trunk = run(*TRUNK, *rewards, name="trunk")
    other = branch("reward.length.unit=characters", "reward.custom.at_least=2000", "bounds.rate=0.2")
    mine, theirs = logged_steps(other), logged_steps(trunk)
    assert mine[3]["rewards/length/multiplier"] == 0 < theirs[3]["rewards/length/multiplier"]
    found = [row["rewards/custom/multiplier"] for row in mine[2:5]]
    assert found == pytest.approx([3.2, 3.3, 3.5])  # damping x 1, and the rates of the batches so far


def test_a_changed_kl_coefficient_replaces_the_saved_one(run, branch):
    run(*TRUNK, "algo=ppo", "trainer.kl_coef=0.1", name="trunk")
    assert [row["kl_coef"] for row in logged_steps(branch("trainer.kl_coef=0.7"))][2:4] == [0.1, 0.7]


def test_a_branch_of_an_extended_run_keeps_its_length(cli, exp, branch, small):
    assert cli(*(line for line in small if "max_steps" not in line), "scale=quick", "run_dir=trunk").status == 0
    assert exp("resume", "trunk", "trainer.max_steps=17").status == 0
    assert read(branch("seed=1", start="trunk/checkpoints/checkpoint-15") / "run.json")["steps"] == 17


def test_a_checkpoint_of_the_first_release_can_be_branched(exp, branch, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    unpack(tmp_path)
    unpack(tmp_path, "ppo-head")
    copy = branch(start="runs/ppo-head")
    assert exp("resume", "runs/ppo-head").status == 0
    torch.testing.assert_close(final_weights(copy), final_weights(tmp_path / "runs/ppo-head"), rtol=0, atol=0)


def test_what_cannot_be_branched_is_refused_and_leaves_no_folder(run, exp, tmp_path):
    trunk = run(*TRUNK, name="trunk")
    shutil.copytree(trunk, tmp_path / "theirs")
    (tmp_path / "theirs/signature.json").write_text(json.dumps({"signature": "another's"}))
    weights = trunk / "checkpoints/checkpoint-6/adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    for arguments, expected in [
        ([MIDDLE, "trainer.num_generations=2"], "place in the data, so trainer.num_generations must stay 4"),
        ([MIDDLE, "model.lora.r=2", "dry_run=true"], "weights, so model.lora.r must stay 16"),
        (["trunk", "trainer.beta=1"], "start at step 6 and end at step 6"),
        (["trunk", "trainer.max_steps=9"], "adapter_model.safetensors is damaged"),
        (["trunk/checkpoints/checkpoint-99"], "has no whole checkpoint-99"),
        (["theirs/checkpoints/checkpoint-3"], "add --trust"),
        (["nowhere"], "neither a run's folder nor one of its checkpoints"),
    ]:
        result = exp("branch", *arguments, "run_dir=new")
        assert (result.status, expected in result.err, (tmp_path / "new").exists()) == (2, True, False), result.err
    assert "no branch of that one" in exp("branch", MIDDLE, "run_dir=trunk").err
