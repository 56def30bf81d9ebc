"""`-m ... search=halving`"""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from exp.launch.search.plan import plan_rounds
from harness import assert_same_weights, logged_steps, read

LEARNING = ["reward.custom.function=user_rewards.good_words", "trainer.max_steps=9", "trainer.lr_scheduler_type=cosine"]


def test_eight_settings_take_three_rounds():
    assert [(each.settings, each.share) for each in plan_rounds(8, 3)] == [(8, 1 / 9), (3, 1 / 3), (2, 1)]


@given(st.integers(2, 500), st.floats(1.01, 20))
def test_rounds_narrow_down_to_two_that_run_to_the_end(settings, factor):
    rounds = plan_rounds(settings, factor)
    assert (rounds[0].settings, rounds[-1].settings, rounds[-1].share) == (settings, 2, 1)
    assert [each.settings for each in rounds] == sorted({each.settings for each in rounds}, reverse=True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "Add -m"),
        ("-m seed=1,2", "two or more settings"),
        ("-m reward.custom.weight=1,2", "changes with reward.custom.weight"),
        ("-m eval.temperature=0.5,1", "changes with eval.temperature"),
        ("-m trainer.beta=0,-1", "trainer.beta"),
        ("-m trainer.beta=0,1 hydra/sweeper=optuna", "Remove hydra/sweeper=optuna"),
    ],
)
def test_a_search_that_cannot_rank_is_refused_before_any_job(cli, small, tmp_path, arguments, expected):
    result = cli(*small, "search=halving", *arguments.split())
    assert (result.status, expected in result.err) == (2, True), result.err
    assert not list(tmp_path.rglob("metrics.jsonl"))


def test_a_dry_run_says_the_rounds(cli, small):
    result = cli("-m", *small, "search=halving", "trainer.beta=0,1,2", "seed=1,2", "dry_run=true")
    assert (result.status, "3 settings to 33%, then 2 settings to 100%" in result.out) == (0, True), result.err


@pytest.mark.slow
def test_a_search_stops_the_worst_resumes_itself_and_ends_as_a_plain_run(cli, exp, run, small, tmp_path, monkeypatch):
    settings = [*LEARNING, "reward.custom.function=user_rewards.good_until_stopped"]
    assert cli("-m", *small, "search=halving", "reward.custom.weight=1,2", "run_dir=sweep").status == 2  # and forgotten
    monkeypatch.setenv("INTERRUPT_AFTER", "5")
    stopped = cli("-m", *small, *settings, "trainer.learning_rate=0,0.02,0.05", "search=halving", "run_dir=sweep")
    assert (stopped.status, "exp resume sweep" in stopped.err) == (75, True), stopped.err
    monkeypatch.delenv("INTERRUPT_AFTER")
    result = exp("resume", "sweep")
    assert result.status == 0, result.err
    search, jobs = read(tmp_path / "sweep/search.json"), [tmp_path / "sweep" / name for name in "012"]
    *finalists, loser = sorted(jobs, key=lambda job: -sum(row["reward"] for row in read(job / "evals/step-3.jsonl")))
    assert [logged_steps(job)[-1]["step"] for job in (*finalists, loser)] == [9, 9, 3]
    statuses = [line.split()[1] for line in exp("ls", "sweep").out.splitlines()[1:]]
    assert statuses == ["stopped" if job == loser else "finished" for job in jobs]
    means = [read(job / "eval.json")["after"]["reward"]["mean"] for job in finalists]
    winner = finalists[means[1] > means[0]]
    assert search["winner"] == f"trainer.learning_rate={(0, 0.02, 0.05)[jobs.index(winner)]}"
    assert search["lead"]["mean"] == pytest.approx(abs(means[0] - means[1]))
    assert_same_weights(winner, run(*settings, search["winner"]))
    again = exp("resume", "sweep").out
    assert ("winner" in again, "Job " in again) == (True, False)
    assert "other jobs, steps or factor" in exp("resume", "sweep", "trainer.max_steps=12").err
    assert "trainer.beta" in exp("resume", "sweep", "trainer.beta=0.5").err


def test_a_setting_that_misses_its_bound_ranks_last(cli, small, tmp_path):
    bounded = ["reward=[custom,finished]", "reward.finished.at_most=-1,2", "trainer.max_steps=1"]
    assert cli("-m", *small, *bounded, "search=halving", "run_dir=sweep").status == 0
    search = read(tmp_path / "sweep/search.json")
    assert (search["winner"], search["rounds"][0][1]["missed"]) == ("reward.finished.at_most=2", ["finished"])
