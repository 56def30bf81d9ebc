import numpy as np
import pytest

from exp.evaluation.intervals import summarise
from harness import assert_same_weights, logged_steps, read


def test_the_interval_is_over_prompts():
    # Prompt means 1, 2 and 6: standard deviation sqrt(7), and t(0.975, 2) = 4.3027 from a table.
    summary = summarise([[0, 2], [2, 2, None], [6], [None]])
    margin = 4.3027 * (7 / 3) ** 0.5
    assert summary == pytest.approx({"mean": 3, "low": 3 - margin, "high": 3 + margin, "n": 3}, abs=1e-3)
    assert summarise([[1.0]]) == {"mean": 1, "low": None, "high": None, "n": 1}


def test_the_interval_covers_the_truth_95_times_in_100_though_samples_of_a_prompt_are_alike():
    random = np.random.default_rng(0)
    trials = (summarise((random.normal(size=(10, 1)) + 0.1 * random.normal(size=(10, 8))).tolist()) for _ in range(600))
    assert 0.92 < np.mean([trial["low"] < 0 < trial["high"] for trial in trials]) < 0.98


def test_evaluating_alone_repeats_a_runs_last_evaluation(run, cli, tmp_path):
    trained = run("trainer.learning_rate=0.01", "trainer.generation_kwargs.stop_strings=[good,day]")
    assert cli("--config-path", trained, "algo=eval", f"model.path={trained}", "run_dir=alone").status == 0
    alone, original = read(tmp_path / "alone" / "eval.json"), read(trained / "eval.json")
    assert alone == {"after": original["after"], "fingerprint": original["fingerprint"]}
    assert original["after"] != original["before"]


def test_evaluating_on_the_way_does_not_change_the_training(run):
    watched = run("eval.every=2", "trainer.logging_steps=10", name="watched")
    assert_same_weights(watched, run(name="plain"))
    rows = read(watched / "evals" / "step-2.jsonl")
    assert len(rows) == 8 * 2
    assert logged_steps(watched)[0]["eval/reward"] == pytest.approx(np.mean([r["reward"] for r in rows]))


def test_greedy_evaluation_ignores_its_seed(run):
    runs = [run("algo=eval", "eval.temperature=0", f"eval.seed={seed}", name=f"seed{seed}") for seed in (1, 2)]
    first, second = (read(folder / "evals" / "after.jsonl") for folder in runs)
    assert first == second
    assert len(first) == 8
