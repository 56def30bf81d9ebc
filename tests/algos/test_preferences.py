"""Preferences, and the three ways to trade rewards off."""

import itertools
import json
import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from scipy.stats import spearmanr
from transformers import AutoModelForCausalLM

import tiny
import user_rewards
from exp.algos.ric.steering import (
    fit_steering,
    frontier_target,
    ignored_objectives,
    is_degenerate,
    near_front,
    shuffle_test,
)
from exp.algos.soup import mixing
from exp.config.measures import simplex
from exp.data.chat.prompting import Scale, Steering, with_scores
from harness import assert_same_run, read
from loading import chat, write


@pytest.fixture
def two(cli, policy, prompts, tmp_path):
    """Runs with two rewards that conflict: the shares of a reply's six words that are "good", and that are "bad"."""
    (tmp_path / "mine" / "reward").mkdir(parents=True)
    for word in ("good", "bad"):
        entry = {"_target_": "exp.rewards.function.from_function", "function": "user_rewards.counts"}
        (tmp_path / "mine" / "reward" / f"{word}.yaml").write_text(
            json.dumps({word: {**entry, "kwargs": {"word": word}}})
        )

    def call(*overrides, status=0):
        task = [f"model.path={policy}", "dataset=file", f"dataset.path={prompts}", "dataset.eval_size=8"]
        settings = ["hardware=cpu", "reward=[good,bad]", "trainer.max_completion_length=6"]
        result = cli("--config-dir", "mine", *task, *settings, *overrides)
        logs = "".join(log.read_text()[-2000:] for log in tmp_path.glob("*/logs/rank0.log"))
        assert result.status == status, result.err + logs
        return result

    return call


def assert_steers(points):
    for name in ("good", "bad"):
        shares, scores = [p["preference"][name] for p in points], [p["rewards"][name] for p in points]
        assert spearmanr(shares, [score["mean"] for score in scores]).statistic > 0.7
        most, least = scores[shares.index(1)], scores[shares.index(0)]
        assert (most["low"] or most["mean"]) > (least["high"] or least["mean"])  # equal scores have no interval


@given(st.integers(2, 5), st.integers(2, 7))
def test_the_grid_is_the_whole_simplex(parts, points):
    expected = {p for p in itertools.product(range(points), repeat=parts) if sum(p) == points - 1}
    grid = simplex(parts, points)
    assert {tuple(round(share * (points - 1)) for share in point) for point in grid} == expected
    assert len(grid) == len(expected)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("preference=[0.5,0.6]", "sum to 1"),
        ("preference=1.5", "between 0 and 1"),
        ("preference=[0.5,0.25,0.25]", "needs 2 numbers, one for each of good, bad"),
        ("preference=0.5 reward.bad.weight=0", "two or more rewards"),
        ("algo=ric eval.grid=[[1,1]]", "eval.grid="),
        ("algo=ric trainer.max_steps=5", "algo.offline_steps"),
        ("algo=ric algo.levels.good=[few,many]", "words for good, but the objectives are good, bad"),
        ("algo=ric algo.levels.good=[few,many] algo.levels.bad=[few,few]", "algo.levels.bad needs two or more"),
        ("algo=soup algo.runs=[mine]", "one model for each of good, bad"),
        ("algo=soup algo.runs=[mine,gone]", "there is no folder"),
    ],
)
def test_a_wrong_preference_is_refused(two, tmp_path, overrides, expected):
    assert expected in two(*overrides.split(), status=2).err
    assert not (tmp_path / "outputs").exists()


def test_scalarised_runs_and_their_soups_follow_the_preference(two, exp, tmp_path):
    for share in (0, 0.3, 1):
        two(f"preference={share}", "trainer.max_steps=14", "trainer.learning_rate=0.02", f"run_dir=rl/{share}")
    points = [
        {"preference": {"good": share, "bad": 1 - share}, **read(tmp_path / f"rl/{share}/eval.json")["after"]}
        for share in (0, 0.3, 1)
    ]
    assert points[2]["rewards"]["good"]["low"] > max(point["rewards"]["good"]["high"] for point in points[:2])
    assert points[2]["rewards"]["bad"]["high"] < min(point["rewards"]["bad"]["low"] for point in points[:2])
    for row in read(tmp_path / "rl/0.3/evals/after.jsonl"):
        assert row["reward"] == pytest.approx(0.3 * row["rewards"]["good"] + 0.7 * row["rewards"]["bad"])

    inputs = {file: file.read_bytes() for file in (tmp_path / "rl").rglob("*") if file.is_file()}
    two("algo=soup", "algo.runs=[rl/1,rl/0]", "run_dir=grid")
    front = read(tmp_path / "grid/eval.json")["front"]
    assert len(front) == 11 and not (tmp_path / "grid/final_model").exists()
    assert_steers(front)
    assert (front[0]["rewards"], front[-1]["rewards"]) == (points[0]["rewards"], points[2]["rewards"])
    two("algo=soup", "algo.runs=[rl/1,rl/0]", "preference=0.8", "export.merge=true", "run_dir=one")
    two("algo=eval", "model.path=one", "run_dir=again")
    assert read(tmp_path / "again/eval.json")["after"]["rewards"] == front[8]["rewards"]
    assert inputs == {file: file.read_bytes() for file in (tmp_path / "rl").rglob("*") if file.is_file()}

    assert "trained for bad, but stands in the place of good" in two("algo=soup", "algo.runs=[rl/0,rl/1]", status=2).err
    other = tiny.save(tmp_path / "other", tiny.causal_lm(seed=5))
    assert "must share one base" in two("algo=soup", "algo.runs=[rl/1,rl/0]", f"model.path={other}", status=2).err
    assert "mixes adapters and whole" in two("algo=soup", "algo.runs=[rl/1,other]", status=2).err

    assert exp("report", "rl", "grid", "--json", "r.json").status == 0
    rl, soup = read(tmp_path / "r.json")["fronts"][0]["methods"]
    assert (len(rl["points"]), len(soup["points"])) == (3, 11)
    assert soup["device_seconds"] > sum(read(tmp_path / f"rl/{share}/compute.json")["seconds"] for share in (0, 1))


def test_a_soup_keeps_the_scale_that_its_runs_measured(two, tmp_path):
    measured = "reward.good.normalize=measured"
    for share in (0, 1):
        two(measured, f"preference={share}", "trainer.max_steps=1", f"run_dir=rl/{share}")
    two(measured, "algo=soup", "algo.runs=[rl/1,rl/0]", "preference=0.5", "eval.temperature=0.5", "run_dir=soup")
    assert read(tmp_path / "soup/normalization.json") == read(tmp_path / "rl/1/normalization.json")


def average(models, shares):
    states = [model.state_dict() for model in models]
    return {name: sum(share * state[name] for state, share in zip(states, shares, strict=True)) for name in states[0]}


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_adapters_are_averaged_as_their_changes_to_the_weights(tmp_path, kind):
    base, merged = tiny.save(tmp_path / "base", tiny.causal_lm(kind)), []
    some = ["c_fc"] if kind == "gpt2" else ["q_proj", "up_proj"]
    recipes = [{"r": 2, "target_modules": "all-linear"}, {"r": 5, "target_modules": some, "use_rslora": True}]
    for number, recipe in enumerate(recipes):
        torch.manual_seed(number)
        settings = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=3, **recipe)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings)
        model.save_pretrained(tmp_path / str(number))
        merged.append(model.merge_and_unload())
    mixing.mix([mixing.SavedModel(tmp_path / name) for name in "01"], [0.3, 0.7], tmp_path / "soup")
    soup = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "soup").merge_and_unload()
    torch.testing.assert_close(soup.state_dict(), average(merged, [0.3, 0.7]))


def test_whole_models_are_averaged_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(mixing, "_SHARD_BYTES", 20_000)
    models = [tiny.causal_lm(seed=seed) for seed in range(3)]
    for number, model in enumerate(models):
        model.save_pretrained(tmp_path / str(number), max_shard_size=f"{10 + 30 * number}KB")
    mixing.mix([mixing.SavedModel(tmp_path / name) for name in "012"], [0.2, 0.5, 0.3], tmp_path / "soup")
    assert len(list(tmp_path.glob("soup/*.safetensors"))) > 2
    soup = AutoModelForCausalLM.from_pretrained(tmp_path / "soup")
    torch.testing.assert_close(soup.state_dict(), average(models, [0.2, 0.5, 0.3]))


@pytest.mark.parametrize(("mapping", "expected"), [("l2", [0.8, 1.4]), ("linear", [-4 / 7, 5 / 7]), ("max", [2, 2])])
def test_a_preference_becomes_targets(mapping, expected):
    steering = Steering({"a": Scale(0, 1, -4, 4), "b": Scale(0, 1, -1, 2)}, mapping)
    assert steering.targets({"a": 3 / 7, "b": 4 / 7}) == pytest.approx(expected)


def test_scores_are_written_before_the_reply():
    assert with_scores("Hi", [0.31, -1.24, -0.04]) == "Hi <rm1_score> 0.3 <rm2_score> -1.2 <rm3_score> 0.0"
    assert with_scores(chat("a", "b", "c"), [1]) == chat("a", "b", "c <rm1_score> 1.0")


def test_words_divide_each_range_into_equal_parts():
    levels = {"b": ["short", "long"], "a": ["sad", "calm", "glad"]}
    steering = Steering({"a": Scale(0, 1, -1, 2), "b": Scale(0, 1, -4, 4)}, levels=levels)
    asked = [[-9, 9], [-0.1, -0.1], [0.1, 0.1], [0.9, -4], [1.1, 4], [2, -9]]
    words = ["sad, long", "sad, short", "calm, long", "calm, short", "glad, long", "glad, short"]
    assert [steering.prompt("Hi", scores) for scores in asked] == [f"Hi ({each})" for each in words]


def test_shuffling_raises_the_loss_for_the_scores_that_are_read():
    rows = [{"prompt": n // 2, "truth": n, "rewards": {"read": n, "ignored": n}} for n in range(16)]

    def losses(given):
        return [2 + 0.5 * (row["rewards"]["read"] != row["truth"]) for row in given]

    tested = shuffle_test(rows, ["read", "ignored"], losses, seed=0)
    means = {name: summary["mean"] for name, summary in tested.items()}
    assert means == {"loss": 2, "loss_rise/read": 0.5, "loss_rise/ignored": 0} and tested["loss"]["n"] == 8
    assert ignored_objectives(tested, ["read", "ignored"]) == ["ignored"]


def test_a_round_keeps_what_is_good_on_any_objective():
    rows = [{"rewards": {"a": n, "cost": (n + 5) % 11}} for n in range(11)]
    steering = fit_steering(rows, {"a": 1, "cost": -2}, None, None, "l2")
    assert steering.z_scores(rows[6]["rewards"]) == pytest.approx([1 / math.sqrt(10), 5 / math.sqrt(10)])
    assert [row["rewards"]["a"] for row in near_front(rows, steering, 0.7)] == [6, 7, 8, 9, 10]
    targets = [frontier_target(steering, random.Random(seed)) for seed in range(20)]
    assert {tuple(z == steering.scales["a"].high for z in target) for target in targets} == {(0, 1), (1, 0)}
    assert all(map(is_degenerate, ["Well......", "so . . . . . so", "ok :) :) :)", "😊😊😊", " "]))
    assert not any(map(is_degenerate, ["Well... no.", "Thanks :)", "See 1.2.3.4.5.6", "Good 😊"]))


@pytest.fixture
def ric(two, tmp_path):
    """A tiny model's words are whole tokens, so the scores are among its words."""
    scores = ["<rm1_score>", "<rm2_score>", *(f"{n / 10:.1f}" for n in range(-30, 31))]
    scores[2:6] = ["(few,", "(many,", "few)", "many)"]  # in place of numbers that no reply reaches
    words = tiny.WORDS + scores
    model = tiny.causal_lm(vocab_size=len(tiny.SPECIAL + words))
    tiny.save(tmp_path / "numerate", model, tiny.tokenizer(words=words))
    replies = itertools.cycle(" ".join(["good"] * n + ["bad"] * (6 - n)) for n in range(7))
    write(
        tmp_path / "d.jsonl", [{"prompt": p, "chosen": next(replies), "rejected": next(replies)} for p in tiny.PROMPTS]
    )
    settings = ["algo=ric", "model.path=numerate", "dataset.path=d.jsonl", "trainer.learning_rate=0.01"]
    return lambda *overrides, **options: two(*settings, "algo.round_samples=70", *overrides, **options)


def test_rewards_in_context_steers(ric, two, exp, tmp_path):
    user_rewards.PROMPTS_SEEN.clear()
    stages = ["algo.offline_steps=90", "algo.rounds=1", "algo.round_steps=5", "algo.mapping=linear", "eval.grid=7"]
    ric(*stages, "model.lora=null", "dataset.eval_size=16", "run_dir=run")
    evaluation, rows = read(tmp_path / "run/eval.json"), read(tmp_path / "run/evals/front.jsonl")
    assert_steers(evaluation["front"])
    assert any(evaluation["after"]["metrics"][f"loss_rise/{name}"]["low"] > 0 for name in ("good", "bad"))
    assert set(tiny.PROMPTS) == user_rewards.PROMPTS_SEEN
    assert len(rows) == 7 * 16 * 4 and rows[-1]["desired"] == pytest.approx({"good": 1, "bad": 0}, abs=0.02)
    learnt = [row for file in tmp_path.glob("run/checkpoints/round-?.jsonl") for p in read(file) for row in p["rows"]]
    assert len(learnt) == 2 * 24 + 70 and not {row["prompt"] for row in learnt} & {row["prompt"] for row in rows}
    assert [exp("generate", "run", "a day", "--preference", p).out.split() for p in ("1,0", "0")] == [
        ["good"] * 6,
        ["bad"] * 6,
    ]
    assert "sum to 1" in exp("generate", "run", "a day", "--preference", "1,1").err
    two("algo=eval", "model.path=run", "dataset.path=d.jsonl", "dataset.eval_size=16", "eval.grid=7", "run_dir=again")
    again = read(tmp_path / "again/eval.json")
    assert (again["front"], again["fingerprint"]) == (evaluation["front"], evaluation["fingerprint"])


def test_words_steer_the_run_and_its_saved_model(ric, two, exp, tmp_path):
    stages = ["algo.offline_steps=40", "algo.rounds=1", "algo.round_steps=2", "model.lora=null", "eval.grid=2"]
    shown = ric(*stages, "algo.levels={good:[few,many],bad:[few,many]}", "run_dir=run").out
    front = read(tmp_path / "run/eval.json")["front"]
    assert_steers(front)
    assert "loss_rise/good" in shown
    good, bad = (exp("generate", "run", "a day", "--preference", p).out.count("good") for p in "10")
    assert good > 3 > bad
    two("algo=eval", "model.path=run", "dataset.path=d.jsonl", "eval.grid=2", "run_dir=again")
    assert read(tmp_path / "again/eval.json")["front"] == front


def test_a_model_that_cannot_read_the_scores_is_warned_of(ric, policy, tmp_path):
    """To this model every number is the same unknown word."""
    shown = ric(f"model.path={policy}", "algo.offline_steps=1", "algo.rounds=0", "preference=0.5", "run_dir=run").out
    assert "may not read the scores of good, bad" in shown
    assert read(tmp_path / "run/eval.json")["after"]["metrics"]["loss_rise/good"]["mean"] == 0


def test_rewards_in_context_normalizes_as_other_algorithms_do(ric, two, tmp_path):
    pairs = read(tmp_path / "d.jsonl")
    write(tmp_path / "d.jsonl", [{**pair, "chosen": pair["rejected"]} for pair in pairs[:9]] + pairs[9:])
    ric("algo.offline_steps=1", "algo.rounds=0", "preference=0.5", "reward.good.normalize=measured", "run_dir=ric")
    two("model.path=numerate", "dataset.path=d.jsonl", "reward.good.normalize=measured", "run_dir=grpo")
    assert read(tmp_path / "ric/normalization.json") == read(tmp_path / "grpo/normalization.json")


def test_every_stage_of_rewards_in_context_resumes(ric, tmp_path, monkeypatch):
    monkeypatch.setattr("exp.algos.ric.labelling._PROMPTS_IN_A_PIECE", 20)
    stages = ["algo.offline_steps=3", "algo.round_steps=2", "algo.round_samples=30", "eval.grid=3"]
    monkeypatch.setattr(user_rewards, "CALLS", [])
    ric(*stages, "run_dir=whole")
    calls, user_rewards.CALLS = len(user_rewards.CALLS), []
    # Two calls make a piece. These fall in scoring the dataset, both rounds, and the evaluation.
    monkeypatch.setattr(user_rewards, "FAILING_CALLS", {3, 12, 17, 22})
    for _ in user_rewards.FAILING_CALLS:
        assert "call failed" in ric(*stages, "run_dir=cut", status=1).err
    ric(*stages, "run_dir=cut")
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert len(user_rewards.CALLS) == calls + 4
