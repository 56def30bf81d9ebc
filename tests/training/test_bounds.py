"""Bounds on rewards, the best step, and the signs of a gamed reward."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from exp.config.measures import Bound
from exp.config.schema import BoundsConfig
from exp.errors import UserError
from exp.rewards.combined import Rewards
from exp.rewards.reward import Reward
from exp.tasks.scores import Evaluation, similarity_of
from exp.tasks.trends import GamingWatch
from exp.training.experience.bounds import Bounds
from harness import assert_same_run, assert_same_weights, complete, logged_steps, read

BOUNDED = (
    *("reward=[custom,length,finished]", "reward.length.unit=characters"),
    *("reward.length.at_least=0", "reward.finished.at_most=1"),
)
PEAKED = (
    *("reward.custom.function=user_rewards.rises", "trainer.max_steps=8", "eval.every=1", "trainer.save_steps=0"),
    *("reward.gold._target_=exp.rewards.function.from_function", "reward.gold.function=user_rewards.peaks_early"),
    *("reward.gold.weight=0", "eval.measure=gold", "eval.patience=2", "export.weights=best"),
)


def bandit(bound, unit=1.0, steps=400, **settings):
    """REINFORCE on two arms. The second pays 1 more, and costs `unit`. Returns its share at each step."""
    rewards, warnings = Rewards([Reward("pay", 1, print), Reward("cost", 0, print, bound=bound)]), []
    bounds, random = Bounds(rewards, BoundsConfig(**settings), warnings.append), np.random.default_rng(0)
    logit, shares, totals = 0.0, [], []
    for _ in range(steps):
        shares.append(1 / (1 + np.exp(-logit)))
        arms = (random.random(128) < shares[-1]).astype(float)
        samples = [{"rewards": {"pay": arm, "cost": unit * arm}} for arm in arms.tolist()]
        samples = [{**sample, "reward": rewards.total(sample["rewards"])} for sample in samples]
        totals = np.array([bounds.total(sample) for sample in samples])
        logit += np.mean((totals - totals.mean()) * (arms - shares[-1]))
        bounds.observe(samples)
        bounds.update()
    return np.array(shares), totals, warnings


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
def test_the_policy_settles_at_the_constrained_optimum_whatever_the_scale(unit):
    shares, _, warnings = bandit(Bound(at_most=0.3 * unit), unit)
    assert shares[200:] == pytest.approx(0.3, abs=0.05)
    assert not warnings


def test_damping_stops_the_swinging():
    assert bandit(Bound(at_most=0.3))[0][100:].std() < bandit(Bound(at_most=0.3), damping=0)[0][100:].std() / 3


def test_a_bound_that_holds_anyway_costs_nothing():
    assert bandit(Bound(at_least=0.1), steps=50)[0] == pytest.approx(bandit(None, steps=50)[0])


def test_a_bound_out_of_reach_is_reported_and_keeps_the_scale():
    _, totals, (warning,) = bandit(Bound(at_most=-5), steps=120)
    assert "reward.cost.at_most=-5 may be out of reach" in warning
    assert np.abs(totals).max() < 2


@pytest.mark.parametrize(
    ("bound", "interval", "verdict"),
    [
        (Bound(at_least=1), (1, 2), "met"),
        (Bound(at_least=1), (0.5, 2), "unclear"),
        (Bound(at_least=1), (0, 0.9), "missed"),
        (Bound(at_most=1), (1.1, 2), "missed"),
        (Bound(0, 1), (-1, 2), "unclear"),
        (Bound(0, 1), (0.2, 0.8), "met"),
        (Bound(0, 1), (None, None), "unclear"),
    ],
)
def test_a_verdict_takes_the_whole_interval(bound, interval, verdict):
    assert bound.verdict(*interval) == verdict


@pytest.mark.parametrize("algo", ["grpo", "rloo", "ppo"])
def test_a_bounded_run_logs_its_multiplier_and_verdict(algo, cli, small, tmp_path):
    result = cli(*small, *BOUNDED, f"algo={algo}", "trainer.max_steps=2", "run_dir=run")
    assert result.status == 0, result.err
    first, second = logged_steps(tmp_path / "run")
    assert -first["rewards/length/mean"] > first["rewards/length/std"] > 0
    assert [row["rewards/length/multiplier"] for row in (first, second)] == pytest.approx([0, 0.1 + 3])
    assert second["rewards/finished/multiplier"] == 0
    assert second["reward"] == pytest.approx(second["rewards/custom/mean"])
    assert all(s["rewards"]["finished"] == (s["stop"] != "length") for s in read(tmp_path / "run/samples.jsonl"))
    assert "length at least 0 is missed" in result.out
    assert "finished at most 1 is met" in result.out


def test_a_bounded_run_resumes_exactly_and_differs_from_an_unbounded_one(run, cli, small, exp, tmp_path, monkeypatch):
    settings = [*BOUNDED, "reward.custom.function=user_rewards.interrupts", "trainer.max_steps=4"]
    whole = run(*settings)
    monkeypatch.setenv("INTERRUPT_AFTER", "2")
    assert cli(*small, *settings, "run_dir=cut").status == 75
    monkeypatch.delenv("INTERRUPT_AFTER")
    assert exp("resume", "cut").status == 0
    assert_same_run(tmp_path / "cut", whole)
    with pytest.raises(AssertionError):
        assert_same_weights(whole, run(*settings[4:], name="free"))
    assert exp("report", whole, "--json", "r.json").status == 0
    assert read(tmp_path / "r.json")["groups"][0]["scores"]["length"]["bound"] == "at least 0: missed"


def test_a_reward_that_has_its_own_at_least_still_gets_it(run):
    folder = run("reward.own._target_=user_rewards.own_threshold", "reward.own.at_least=99", "trainer.max_steps=1")
    (row,) = logged_steps(folder)
    assert row["rewards/own/mean"] == 0
    assert "rewards/own/multiplier" not in row


def test_a_run_stops_past_its_peak_and_exports_that(cli, small, run, tmp_path):
    result = cli(*small, *PEAKED, "model.lora=null", "run_dir=peaked")
    folder = tmp_path / "peaked"
    assert result.status == 0, result.err
    assert [row["step"] for row in logged_steps(folder)] == [1, 2, 3, 4]
    best = read(folder / "eval.json")["best"]
    assert (best["step"], best["measure"]) == (2, "rewards/gold")
    assert best["rewards"]["gold"]["mean"] == logged_steps(folder)[1]["eval/rewards/gold"]
    assert "may be gamed. Since step 2" in " ".join((result.out + result.err).split())
    assert_same_weights(folder, run(*PEAKED[:-3], "model.lora=null", "trainer.max_steps=2"))


def test_a_run_that_stopped_early_exports_again_or_goes_on(run, exp, tmp_path):
    folder = run(*PEAKED)
    assert exp("report", folder, "--json", "r.json").status == 0
    shown = read(tmp_path / "r.json")["groups"][0]["scores"]["gold"]["after"]["mean"]
    assert shown == pytest.approx(read(folder / "eval.json")["best"]["rewards"]["gold"]["mean"])
    assert exp("resume", folder, "export.weights=last").status == 0
    assert len(logged_steps(folder)) == 4
    assert_same_weights(folder, run(*PEAKED[:-3], "trainer.max_steps=4", name="four"))
    assert exp("resume", folder, "eval.patience=null").status == 0
    assert_same_weights(folder, run(*PEAKED[:-3], name="eight"))


def rows_of(replies):
    return [
        {"prompt_id": n, "completion": text, "reward": 0, "rewards": {"length": 0}} for n, text in enumerate(replies)
    ]


@given(st.lists(st.lists(st.sampled_from("abc"), min_size=6, max_size=9), min_size=5, max_size=8))
def test_similarity_is_the_mean_overlap_of_two_replies(replies):
    pairs = [{words[n] + words[n + 1] for n in range(len(words) - 1)} for words in replies]
    overlaps = [len(a & b) / len(a) for i, a in enumerate(pairs) for j, b in enumerate(pairs) if i != j]
    assert similarity_of(rows_of(map(" ".join, replies))) == pytest.approx(np.mean(overlaps))


def test_replies_that_become_alike_are_told_of_once_unless_they_are_short(policy):
    varied = Evaluation.of(rows_of(" ".join(word + letter for word in "uvwxyz") for letter in "abcdef"))
    alike = Evaluation.of(rows_of(["What a kind friend you are!"] * 6))
    watch = GamingWatch(complete(f"model.path={policy}", "reward=length"))
    assert watch.observe(0, varied) + watch.observe(1, Evaluation.of(rows_of(["yes"] * 6))) == []
    assert "share 100% of their word pairs, up from 0%" in watch.observe(2, alike)[0]
    assert watch.observe(3, alike) == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["reward=sentiment", "reward.sentiment.at_least=1"], "no reward is left to raise"),
        (["reward=[rm,length]", "reward.length.at_least=1", "reward.length.weight=2"], "Remove reward.length.weight"),
        (["reward=[rm,length]", "reward.length.at_least=1", "reward.length.at_most=0"], "must be below"),
        (["reward=[rm,length]", "reward.length.at_least=1", "algo=pairs"], "can't use the bound on reward.length"),
        (["eval.measure=rn", "eval.every=1"], "none of the run's rewards"),
        (["eval.patience=2"], "Set eval.every"),
        (["export.weights=best", "eval.every=1", "checkpoint.keep_best=false"], "keep_best"),
    ],
)
def test_a_mistake_is_named(overrides, message, policy):
    with pytest.raises(UserError, match=message):
        complete(f"model.path={policy}", *overrides)
