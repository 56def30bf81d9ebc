"""The samplers of training, and how far their log-probabilities are from the trainer's."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import parity
from exp.rollout.sampler import Sampler
from harness import read
from parity import REUSED, assert_same_update, stock
from rig import build_trainer, whole_weights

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
    rows = read(run(*overrides.split(), "trainer.learning_rate=0.01") / "metrics.jsonl")
    assert [row[f"{GAP}/max"] for row in rows] == pytest.approx([0] * 3, abs=1e-4)
    assert all(row["grad_norm"] > 0 for row in rows)


def test_a_large_gap_is_warned_of_once(cli, small, tmp_path, monkeypatch):
    sample = Sampler.sample

    def off(*arguments):
        return [replace(r, log_probs=tuple(p - 0.25 for p in r.log_probs)) for r in sample(*arguments)]

    monkeypatch.setattr(Sampler, "sample", off)
    result = cli(*small, "run_dir=run")
    assert result.out.count("the sampler's log-probabilities are 0.25 a token") == 1
    assert read(tmp_path / "run" / "metrics.jsonl")[0][f"{GAP}/mean"] == pytest.approx(0.25, abs=1e-4)


@pytest.fixture
def vllm(monkeypatch):
    """vLLM can't run here. This stands where TRL's client of it does, for TRL's trainer and for ours."""
    made = []

    def generate(prompts, images, num_generations, profiler=None):
        ids = [parity.completion(prompt, row) for row, prompt in enumerate(prompts)]
        filtered = made[-1].return_sampling_mask
        log_probs = [[[(-1.0 if filtered else -3.2) + t % 3 / 5] for t in row] for row in ids]
        return (
            prompts,
            ids,
            log_probs,
            None,
            [[[t, 0, 3][: 2 + t % 2] for t in row] for row in ids] if filtered else None,
        )

    def client(**options):
        made.append(SimpleNamespace(**options, generate=generate, syncs=[]))
        made[-1].sync_weights = lambda: made[-1].syncs.append(1)
        return made[-1]

    monkeypatch.setattr("exp.config.trainer._PACKAGES", {})
    monkeypatch.setattr("trl.trainer.grpo_trainer.is_vllm_available", lambda **_: True)
    for module in ("trl.trainer.grpo_trainer", "exp.training.engines"):
        monkeypatch.setattr(f"{module}.VLLMGeneration", client)
    return made


MODE = "trainer.vllm_importance_sampling_mode"


@pytest.mark.parametrize(
    "overrides",
    [
        "trainer.vllm_importance_sampling_clip_max=1.2",
        f"{MODE}=token_truncate trainer.vllm_importance_sampling_clip_min=0.9 trainer.top_k=3 {REUSED}",
        f"{MODE}=sequence_truncate trainer.top_k=3 algo.fast=false",
        f"{MODE}=token_mask trainer.vllm_importance_sampling_clip_max=1.2 trainer.loss_type=vespo {REUSED}",
        f"{MODE}=token_mask trainer.top_k=3 algo._target_=test_own_objective.Unchanged",
        "trainer.vllm_importance_sampling_correction=false trainer.off_policy_mask_threshold=0.2",
    ],
)
def test_what_vllm_returns_is_used_as_stock_trl_uses_it(small, tmp_path, vllm, overrides):
    settings = [*small, *parity.SETTINGS, "trainer.use_vllm=true", *overrides.split()]
    trainer = build_trainer(tmp_path, *settings)
    start = whole_weights(trainer)
    actual = parity.outcome(trainer, start)
    expected = stock(tmp_path, start, *settings, classes=(GRPOTrainer, GRPOConfig))
    assert_same_update(actual, expected)
    assert actual["logs"][0].keys() >= expected["logs"][0].keys()
    ours, theirs = (
        {name: value for name, value in vars(client).items() if isinstance(value, int | float | str | list | None)}
        for client in (vllm[0], vllm[-1])
    )
    assert ours == theirs


def test_vllm_gets_the_stop_settings_under_its_own_names(small, tmp_path, vllm):
    stops = ["trainer.generation_kwargs.stop_strings=[good]", "trainer.generation_kwargs.eos_token_id=7"]
    build_trainer(tmp_path, *small, "trainer.use_vllm=true", *stops)
    assert vllm[0].generation_kwargs == {"stop": ["good"], "stop_token_ids": [2, 4, 7]}


def test_log_completions_writes_each_batch_as_a_table(run):
    folder = run("trainer.log_completions=true", "trainer.num_completions_to_print=1")
    table = Dataset.from_parquet(str(folder / "checkpoints" / "completions" / "completions_00003.parquet"))
    last = [row for row in read(folder / "samples.jsonl") if row["step"] == 3]
    assert list(table["completion"]) == [row["completion"] for row in last]
    assert list(table["custom"]) == [row["rewards"]["custom"] for row in last]
    assert sum(table["advantage"]) == pytest.approx(0, abs=1e-4) != max(table["advantage"])
