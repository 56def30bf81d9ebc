"""The samplers of training, and how far their log-probabilities are from the trainer's."""

from dataclasses import replace

import pytest
from datasets import Dataset

from exp.rollout.sampler import Sampler
from harness import logged_steps, read
from rig import serving_by

GAP = "sampling/sampling_logp_difference"
PAGES = "trainer.transformers_continuous_batching_config"


@pytest.mark.parametrize(
    "overrides",
    [
        "trainer.temperature=0.7",
        "algo=rloo trainer.top_k=3 trainer.repetition_penalty=1.5 trainer.num_iterations=2",
        "algo=ppo algo.fast=false trainer.temperature=1.3 trainer.top_p=0.5",
        f"trainer.use_transformers_continuous_batching=true {PAGES}.num_blocks=16 "
        f"{PAGES}.max_batch_tokens=64 trainer.temperature=0.7",
    ],
)
def test_every_run_logs_that_the_sampler_agrees_with_the_trainer(run, overrides):
    rows = logged_steps(run(*overrides.split(), "trainer.learning_rate=0.01"))
    assert [row[f"{GAP}/max"] for row in rows] == pytest.approx([0] * 3, abs=1e-4)
    assert all(row["grad_norm"] > 0 for row in rows)


def test_a_large_gap_is_warned_of_once(cli, small, tmp_path, monkeypatch):
    serving = Sampler.serving

    def off(sampler, model, requests, sampling):
        with serving(sampler, model, sampling) as sample:
            return [replace(r, log_probs=tuple(p - 0.25 for p in r.log_probs)) for r in sample(requests)]

    monkeypatch.setattr(Sampler, "serving", serving_by(off))
    result = cli(*small, "run_dir=run")
    assert result.out.count("the sampler's log-probabilities are 0.25 a token") == 1
    assert logged_steps(tmp_path / "run")[0][f"{GAP}/mean"] == pytest.approx(0.25, abs=1e-4)


def test_log_completions_writes_each_batch_as_a_table(run):
    folder = run("trainer.log_completions=true", "trainer.num_completions_to_print=1")
    table = Dataset.from_parquet(str(folder / "checkpoints" / "completions" / "completions_00003.parquet"))
    last = [row for row in read(folder / "samples.jsonl") if row["step"] == 3]
    assert list(table["completion"]) == [row["completion"] for row in last]
    assert list(table["custom"]) == [row["rewards"]["custom"] for row in last]
    assert sum(table["advantage"]) == pytest.approx(0, abs=1e-4) != max(table["advantage"])
