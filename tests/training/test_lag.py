"""`algo.lag`: the schedule, the correction, and runs that are the same however they are delayed or cut."""

import json
import shutil
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from transformers import TrainerCallback

import distilling
import fake_vllm
import waiting_rewards
from exp.errors import UserError
from exp.rollout.scorer import TokenScores
from exp.training.experience.engines import Engine
from exp.training.step import OnPolicyTrainer
from harness import assert_same_run, complete, logged_steps, read
from rig import build_trainer, collect, whole_weights
from test_mix import mix  # noqa: F401
from test_resume import reopen

REWARD = "reward.custom.function=waiting_rewards"
LAGGED = ["algo.lag=2", "trainer.max_steps=5", "trainer.learning_rate=0.02", "trainer.save_steps=1", "eval.samples=1"]
LAGGED += ["trainer.save_total_limit=9", f"{REWARD}.awaited"]
TURNS = "env=custom env._target_=user_environments.Echo reward=[env,custom]"
DYNAMIC = "algo.dynamic_sampling.rounds=1 algo.dynamic_sampling.skip=0.5 dataset.size=8"


def policy_steps(run):
    return dict(sorted({(row["step"], row["policy_step"]) for row in read(run / "samples.jsonl")}))


def cut_at(step, whole, name):
    """A copy of the run, as a kill soon after that step's save would have left it."""
    cut = shutil.copytree(whole, whole.with_name(name))
    later = [path for path in cut.glob("checkpoints/checkpoint-*") if int(path.name.split("-")[1]) > step]
    for folder in (cut / "final_model", *later):
        shutil.rmtree(folder)
    (cut / "evals" / "after.jsonl").unlink()
    (cut / "eval.json").write_text(json.dumps({k: v for k, v in read(cut / "eval.json").items() if k != "after"}))
    reopen(cut)
    return cut


def test_each_batch_is_sampled_by_the_weights_of_the_schedule_and_none_past_the_end(small, tmp_path):
    trainer = build_trainer(tmp_path, *small, *LAGGED, "trainer.save_strategy=no", "dataset.size=8")
    before_update, sampled_by, serving = [], [], trainer.engine.serving

    class Watch(TrainerCallback):
        def on_step_begin(self, *_, **__):
            before_update.append(whole_weights(trainer))

    trainer.add_callback(Watch())
    trainer.engine.serving = lambda sampling: sampled_by.append(whole_weights(trainer)) or serving(sampling)
    trainer.train()
    torch.testing.assert_close(sampled_by, [before_update[n] for n in (0, 0, 0, 1, 2)], rtol=0, atol=0)
    assert not all(map(torch.equal, before_update[1].values(), before_update[2].values()))
    assert not trainer.source.in_flight


def test_a_lag_of_0_is_the_plain_run_and_a_lag_takes_the_same_prompts(run):
    settings = [*LAGGED[1:], "trainer.max_steps=4"]
    plain = run(*settings, "reward.custom.function=user_rewards.varied", name="plain")
    assert_same_run(run(*settings, "reward.custom.function=user_rewards.varied", "algo.lag=0", name="zero"), plain)
    waiting_rewards.BEGUN.clear()
    lagged = run(*settings, "algo.lag=1", f"{REWARD}.needs_the_next", name="lagged")
    assert (policy_steps(plain), policy_steps(lagged)) == ({1: 0, 2: 1, 3: 2, 4: 3}, {1: 0, 2: 0, 3: 1, 4: 2})
    ours, theirs = ([row["prompt_id"] for row in read(each / "samples.jsonl")] for each in (lagged, plain))
    assert ours == theirs
    fresh, *_, stale = (row["sampling/raw_importance_sampling_ratio/max"] for row in logged_steps(lagged))
    assert fresh == pytest.approx(1, abs=1e-4) and stale > 1.01


@pytest.mark.parametrize("algo", ["grpo", "gspo", "rloo", "ppo"])
def test_a_stale_token_has_a_truncated_weight_and_is_clipped_from_the_samplers_probability(small, tmp_path, algo):
    own = ["trainer.kl_coef=0"] if algo == "ppo" else ["trainer.beta=0", "trainer.steps_per_generation=1"]
    settings = [*small, f"algo={algo}", "algo.lag=1", "trainer.gradient_accumulation_steps=1", *own]
    trainer = build_trainer(tmp_path, *settings, completions=lambda *_: [5, 6, 7, 8, 9, 10])
    trainer.current_gradient_accumulation_steps = 1
    if algo == "ppo":
        trainer.model_wrapped = trainer.actor_critic
    batch = collect(trainer, [trainer.train_dataset[0]] * 4).select([0, 1])
    ratios, log_probs = torch.tensor([0.5, 0.9, 1, 1.1, 1.5, 3]), torch.full((2, 6), -2.0, requires_grad=True)
    advantages = torch.tensor([[1.0], [-1.0]]).expand(2, 6)
    stale = {"sampler_log_probs": log_probs.detach() - ratios.log(), "old_log_probs": None}
    batch = replace(batch, **stale, advantages=advantages, kept=batch.mask)
    scored = batch.scored({n: TokenScores(log_probs[n], torch.zeros(6)) for n in range(2)})
    (trainer.terms(scored)["policy_loss"] if algo == "ppo" else trainer.token_losses(scored)).sum().backward()
    expected = torch.tensor([[-0.5, -0.9, -1, -1.1, 0, 0], [0, 0.9, 1, 1.1, 1.5, 2]])
    torch.testing.assert_close(
        log_probs.grad, expected.mean(-1, keepdim=True).expand(2, 6) if algo == "gspo" else expected
    )


@pytest.mark.parametrize(
    "overrides",
    [
        f"{REWARD}.noisy eval.every=2 trainer.logging_steps=2",
        f"algo=ppo trainer.num_ppo_epochs=2 {REWARD}.Counting",
        f"algo=rloo {TURNS} trainer.num_iterations=2 trainer.max_steps=8",
        f"{DYNAMIC} {REWARD}.blocking reward.custom.concurrency=3 reward=[custom,length] reward.length.at_least=-0.01",
        "algo=distill algo.teacher={teacher} algo.reward_weight=1",
        "trainer.use_vllm=true trainer.top_k=5",
    ],
    ids=["grpo", "ppo", "rloo-turns", "dynamic-bounds", "distill", "vllm"],
)
def test_a_run_that_is_cut_and_delayed_is_the_same(run, exp, tmp_path, monkeypatch, overrides):
    fake_vllm.install(monkeypatch)
    teacher = distilling.save_teacher(tmp_path / "teacher") if "teacher" in overrides else None
    whole = run(*LAGGED, *overrides.format(teacher=teacher).split(), name="whole")
    cut = cut_at(2, whole, "cut")
    assert len(read(cut / "checkpoints" / "checkpoint-2" / "in_flight_rank0.json")) == 2
    monkeypatch.setenv("MOST_DELAY", "0.05")
    result = exp("resume", cut)
    assert (result.status, "from step 2" in result.out) == (0, True), result.err
    assert_same_run(cut, whole)


def test_a_mix_resumes_exactly(cli, exp, mix, tmp_path):  # noqa: F811
    result = cli(*mix, *LAGGED[:-1], "trainer.max_steps=4", "run_dir=whole")
    assert result.status == 0, result.err
    cut = cut_at(1, tmp_path / "whole", "cut")
    assert exp("resume", cut).status == 0
    assert_same_run(cut, tmp_path / "whole")
    assert policy_steps(cut) == {1: 0, 2: 0, 3: 0, 4: 1}


def test_a_signal_saves_what_is_in_flight(run, cli, exp, small, tmp_path, monkeypatch):
    settings = [*LAGGED, "reward.custom.function=user_rewards.signals", "trainer.save_steps=9", "algo.lag=1"]
    whole = run(*settings, name="whole")
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL", "SIGINT")
        stopped = cli(*small, *settings, "run_dir=cut")
    assert (stopped.status, "from step 4" in stopped.err) == (75, True), stopped.err
    assert exp("resume", "cut").status == 0
    assert_same_run(tmp_path / "cut", whole)


def test_more_steps_and_branches_go_on_with_the_next_prompts(run, exp, tmp_path):
    def prompts(folder):
        return [row["prompt_id"] for row in read(folder / "samples.jsonl")]

    def replies(folder, step):
        return [row["completion"] for row in read(folder / "samples.jsonl") if row["step"] == step]

    whole, short = run(*LAGGED, name="whole"), run(*LAGGED, "trainer.max_steps=2", name="short")
    assert exp("resume", short, "trainer.max_steps=5").status == 0
    assert policy_steps(short) == {1: 0, 2: 0, 3: 2, 4: 2, 5: 2}
    start, rescored, hotter = whole / "checkpoints" / "checkpoint-2", tmp_path / "rescored", tmp_path / "hotter"
    assert exp("branch", start, "reward.custom.function=user_rewards.skips_some", f"run_dir={rescored}").status == 0
    assert (policy_steps(rescored), replies(rescored, 4)) == (policy_steps(whole), replies(whole, 4))
    assert [row["reward"] is None for row in read(rescored / "samples.jsonl")[16:20]] == [False, True, False, False]
    assert exp("branch", start, "trainer.temperature=1.5", f"run_dir={hotter}").status == 0
    assert policy_steps(hotter) == policy_steps(short)
    assert prompts(short) == prompts(rescored) == prompts(hotter) == prompts(whole)
    assert "algo.lag must stay 2" in exp("branch", start, "algo.lag=0").err


def test_a_branch_trusts_no_reward_for_what_its_namesake_did(run, exp, tmp_path):
    start = run(*LAGGED) / "checkpoints" / "checkpoint-1"
    result = exp("branch", start, f"{REWARD}.with_alarm", f"run_dir={tmp_path / 'branch'}")
    assert result.status == 0, result.err


def test_a_run_that_stops_early_waits_for_no_later_batch(run, monkeypatch):
    monkeypatch.setattr(
        "exp.training.online_stage.OnlineStage.why_stop", lambda s: s.trainer.state.global_step == 2 and "no"
    )
    folder = run(*LAGGED, f"{REWARD}.never_for_step_1")
    assert policy_steps(folder) == {1: 0, 2: 0}
    assert waiting_rewards.CANCELLED.wait(60)


class Elsewhere(Engine):
    """In the background it samples only once the trainer has its batch, which waits, since they share a model."""

    is_remote, meeting, overlaps = True, threading.Barrier(2, timeout=60), 0

    @contextmanager
    def serving(self, sampling):
        if threading.current_thread() is not threading.main_thread() and self._step:
            self.meeting.wait()
            Elsewhere.overlaps += 1
        with super().serving(sampling) as sample:
            yield sample


def after_sampling(trainer, batch, first_stage=OnPolicyTrainer.add_log_probs):
    if (collecting := trainer.source._collecting) and not collecting[1].done():
        if trainer.state.global_step:
            Elsewhere.meeting.wait()
        collecting[1].result()
    return first_stage(trainer, batch)


@pytest.mark.parametrize(
    ("overrides", "overlaps"),
    [
        ("eval.every=2", 2),
        (f"{TURNS} env.threads=2 env.max_episodes=1 trainer.num_iterations=2 trainer.max_steps=10 eval.every=3", 2),
        (f"{TURNS} env._target_=user_environments.WithAlarm", 0),
    ],
    ids=["replies", "threads", "plain-environment"],
)
def test_remote_samplers_work_during_the_update_with_the_same_results(run, monkeypatch, overrides, overlaps):
    in_line = run(*LAGGED, *overrides.split(), name="in-line")
    monkeypatch.setattr(Elsewhere, "overlaps", 0)
    monkeypatch.setattr(OnPolicyTrainer, "add_log_probs", after_sampling)
    monkeypatch.setattr("exp.training.step.load_engine", lambda *arguments: Elsewhere(*arguments[:4]))
    assert_same_run(remote := run(*LAGGED, *overrides.split(), name="remote"), in_line)
    assert Elsewhere.overlaps == overlaps
    assert read(remote / "compute.json")["idle"].keys() == {"all", "rank0", "samplers"}


def test_a_wait_is_booked_as_one(cli, exp, small, tmp_path, monkeypatch):
    monkeypatch.setattr(waiting_rewards, "_delay", lambda: 0.2)
    result = cli(*small, f"{REWARD}.awaited", "trainer.max_steps=1", "run_dir=run")
    (row,) = logged_steps(tmp_path / "run")
    parts = [row[f"time/{name}"] for name in ("sampling", "tools", "reward", "update")]
    assert row["time/reward"] >= 0.2 and row["time/tools"] == 0 and min(parts) >= 0
    assert 0.2 <= row["time/idle"] * sum(parts) <= row["time/reward"] + row["time/sampling"]
    assert f"in training steps: rank0 {row['time/idle']:.0%}" in result.out
    assert exp("report", "run").status == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algo.lag=-1", "algo.lag"),
        ("trainer.generation_kwargs.num_beams=2", "algo.lag=1 .* trainer.generation_kwargs.num_beams"),
        ("trainer.use_transformers_continuous_batching=true trainer.top_k=5", "algo.lag=1 .*continuous_batching"),
    ],
)
def test_what_cant_be_corrected_is_refused(small, overrides, message):
    with pytest.raises(UserError, match=message):
        complete(*small, "algo.lag=1", *overrides.split())


@pytest.mark.slow
def test_two_ranks_under_zero3_resume_exactly(run, exp, monkeypatch):
    ranks = ["hardware.processes=2", "hardware/deepspeed=zero3", "trainer.per_device_train_batch_size=2"]
    whole = run(*LAGGED, *ranks, "trainer.gradient_accumulation_steps=3", "trainer.max_steps=4", name="whole")
    monkeypatch.setenv("MOST_DELAY", "0.1")
    cut = cut_at(1, whole, "cut")
    assert exp("resume", cut).status == 0
    assert_same_run(cut, whole)
    assert logged_steps(cut)[0].keys() >= {"time/idle/rank0", "time/idle/rank1"}


@pytest.mark.slow
def test_a_separate_sampler_gives_the_run_of_one_process(run):
    settings = [*LAGGED, *TURNS.split(), "eval.every=2", "hardware.threads=1"]
    assert_same_run(run(*settings, "hardware.samplers=1", name="apart"), run(*settings, name="together"))
