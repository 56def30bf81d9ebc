"""The dry run's estimate of time, against figures worked out by hand.

The tiny Llama has 2 layers. In each, q and o are 32 x 32, k and v 32 x 16, and the three of the MLP 32 x 48.
"""

import json
from dataclasses import astuple

import pytest
import torch

import tiny
from exp.launch.hardware import declared_machine
from exp.launch.rehearsal import rehearse
from exp.training.estimates import assumptions, hours
from exp.training.estimates.hours import Cost, Device, Work, describe_time, device_of
from exp.training.estimates.work import ModelSize, Replies
from harness import complete, compose

BODY, HEAD = 2 * (2 * 1024 + 2 * 512 + 3 * 1536), 25 * 32
ROUND = ModelSize(layers=10, body=1000, head=100, weight_bytes=2200, attention=5, cache_bytes=3)


def config_of(*overrides):
    return complete(*overrides, machine=declared_machine(compose(*overrides).hardware))


def work_of(*overrides):
    return rehearse(config_of(*overrides), "none").needs.work


def flops(tokens, scored, context):
    return tokens * (2 * BODY + 4 * 64 * context) + scored * 2 * HEAD


@pytest.fixture
def known(small, tmp_path):
    """3 steps of 2 prompts x 4 replies. A prompt is `<s> user I like A B <end> assistant`: 8 tokens, 4 shared."""
    rows = [{"prompt": f"I like {a} {b}"} for a in tiny.WORDS[3:9] for b in tiny.WORDS[3:7]]
    rows = [{**row, "chosen": "good day", "rejected": "bad day"} for row in rows]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sizes = ["trainer.max_completion_length=8", "trainer.gradient_accumulation_steps=2"]
    return [*small, f"dataset.path={tmp_path}/rows.jsonl", "model.lora=null", "model.dtype=float32", *sizes]


def test_a_models_size_leaves_out_embeddings_and_idle_experts():
    assert ModelSize.of(tiny.causal_lm(), torch.bfloat16) == ModelSize(2, BODY, HEAD, 2 * (BODY + HEAD), 64, 128, 3)
    frozen = tiny.causal_lm().requires_grad_(False)
    assert ModelSize.of(frozen, torch.float32).sweeps == 2
    assert ModelSize.of(frozen, torch.float32, recomputes=True).sweeps == 3
    mixture = ModelSize.of(tiny.causal_lm("mixtral", num_local_experts=4, num_experts_per_tok=1), torch.float32)
    routers, idle = 2 * 4 * 32, 2 * 3 * 3 * 1536
    assert (mixture.body, mixture.weight_bytes) == (BODY + routers, 4 * (BODY + routers + idle + HEAD))


def test_layers_may_differ_in_the_width_of_their_heads():
    kinds = ["sliding_attention", "full_attention"]
    model = tiny.causal_lm("gemma4_text", layer_types=kinds, head_dim=8, global_head_dim=16, pad_token_id=0,
                           vocab_size_per_layer_input=25, hidden_size_per_layer_input=8)  # fmt: skip
    size = ModelSize.of(model, torch.float32)
    assert (size.attention, size.cache_bytes) == (4 * (8 + 16), 2 * 2 * (8 + 16) * 4)


def test_sampling_reads_each_distinct_token_once_and_the_weights_in_each_step():
    replies = Replies(rows=8, group=4, prompt=100, shared=60, reply=20, longest=40)
    prompts, written = 60 + 2 * 40, 160
    products = prompts * (2000 + 20 * 50) + written * (2000 + 200 + 20 * 110)
    cache = written * 110 * 3
    assert replies.sampling(ROUND, 8, 100) == Cost(products, (40 + 2) * 2200 + cache, 400, 20)
    assert replies.sampling(ROUND, 2, 100).decoded_layers == 800  # 160 tokens, two at a time
    assert replies.apart().read == 800


def test_an_episode_reads_only_what_each_turn_adds(monkeypatch):
    monkeypatch.setattr(assumptions, "OBSERVATION_TOKENS", 5)
    episodes = Replies(rows=4, group=4, prompt=100, shared=0, reply=10, longest=10, turns=3)
    assert (episodes.read, episodes.written, episodes.length) == (140, 120, 140)
    assert episodes.sampling(ROUND, 4, 512).decoded_layers == 300


@pytest.mark.parametrize(
    ("overrides", "sweeps"),
    [
        ("trainer.beta=0", 3),
        ("trainer.beta=0.1", 4),
        ("algo=rloo trainer.beta=0.1", 5),
        ("algo=ppo trainer.num_ppo_epochs=2 trainer.kl_coef=0", 1 + 2 * 3),
        ("algo=distill algo.teacher={policy} trainer.beta=0", 4),
    ],
)
def test_an_update_counts_every_pass_over_the_distinct_tokens(known, policy, overrides, sweeps):
    quick, slow = work_of(*known, *overrides.format(policy=policy).split()).ends
    assert slow["updating"].flops == pytest.approx(3 * sweeps * flops(12 + 64, 64, 8))
    assert quick["updating"].flops == pytest.approx(3 * sweeps * flops(12 + 16, 16, 5))
    assert slow["sampling"].flops == pytest.approx(3 * (flops(12, 0, 4) + flops(64, 64, 12)))


def test_evaluations_reward_models_critics_and_extra_rounds_count(known, tmp_path):
    rm = ["reward=[rm,custom]", f"reward.rm.path={tiny.save(tmp_path / 'rm', tiny.classifier())}"]
    ppo = ["algo=ppo", "algo.critic=policy", "trainer.num_ppo_epochs=1", "trainer.kl_coef=0"]
    work = work_of(*known, *rm, *ppo, "eval.every=1", "algo.dynamic_sampling.rounds=1")
    slow, a_token = (
        work.ends[1],
        2 * (BODY + 32) + 4 * 64 * 8.5,
    )  # the reward model has a score layer, and reads an <end>
    assert slow["rewards"].float32_flops == pytest.approx(3 * 2 * 8 * 17 * a_token)
    assert slow["updating"].flops == pytest.approx(3 * 4 * (flops(76, 64, 8) + flops(76, 0, 8)))
    an_evaluation = flops(4 + 8 * 4, 0, 4) + flops(128, 128, 12)
    assert slow["evaluating"].flops == pytest.approx(4 * an_evaluation)
    assert slow["evaluating"].float32_flops == pytest.approx(4 * 16 * 17 * a_token)
    assert work.uncounted == ["waiting for reward.custom"]


def test_dpo_passes_both_replies_through_the_policy_and_the_reference(known):
    kept = without(known, "reward", "trainer.num_gen", "trainer.max_completion")
    tokens = 3 * 4 * 2 * 2 * 11  # an epoch is two steps of 8 pairs, and a reply has 3 tokens
    assert work_of(*kept, "algo=dpo").ends[1]["updating"].flops == pytest.approx(4 * flops(tokens, tokens, 5.5))


def without(words, *starts):
    return [word for word in words if not word.startswith(starts)]


def test_pairs_are_sampled_for_every_prompt(known):
    kept = [*without(known, "trainer."), "trainer.max_completion_length=8"]
    slow = work_of(*kept, "algo=pairs", "algo.method=best_of_n", "algo.prompts_per_step=2").ends[1]
    assert slow["sampling"].flops == pytest.approx(12 * (flops(12, 0, 4) + flops(64, 64, 12)))


def test_rewards_in_context_counts_its_rounds_and_steps(known):
    kept = without(known, "trainer.max_steps", "trainer.num_gen")
    stages = ["algo.offline_steps=5", "algo.rounds=2", "algo.round_steps=1", "algo.round_samples=6"]
    slow = work_of(*kept, "algo=ric", "reward=[custom,length]", *stages).ends[1]
    assert slow["sampling"].flops == pytest.approx(2 * (flops(4 + 6 * 4, 0, 4) + flops(48, 48, 12)))
    assert slow["updating"].flops == pytest.approx(3 * flops(7 * 8 * 16, 7 * 8 * 16, 8))


@pytest.fixture
def round_figures(monkeypatch):
    efficiency = assumptions.Efficiency((0.5, 0.25), (1, 0.5), (1, 2), (10, 20), (100, 200))
    monkeypatch.setattr(hours, "EFFICIENCY", {"cuda": efficiency})
    monkeypatch.setattr(hours, "LOADED_BYTES_A_SECOND", (2, 1))


def test_seconds_are_products_plus_reading_plus_layers(round_figures):
    work = Work([{"sampling": Cost(400, 80, 7, 3, float32_flops=40)}] * 2, torch.bfloat16, loaded_bytes=40)
    device = Device("cuda", flops=100, bandwidth=10, float32_flops=20, origin="")
    assert device.seconds(work, 0) == {"starting": 120, "sampling": 12 + 8 + 7 + 30}
    assert device.seconds(work, 1) == {"starting": 240, "sampling": 24 + 16 + 14 + 60}


@pytest.mark.parametrize(
    ("job_seconds", "expected"),
    [
        (80_000, "it fits in launcher.time=4:00:00, with no requeue"),
        (18_100, "that takes 1 to 4 requeues"),  # 36,000 s in jobs of 18,000; 72,000 s in jobs of 17,900
        (3_700, "at launcher.max_requeues=10 the run may stop unfinished"),
        (1_000, "will likely stop unfinished"),
        (150, "on starting"),
    ],
)
def test_hours_are_set_against_the_time_limit(small, round_figures, job_seconds, expected):
    config = config_of(*small[1:], "hardware=8xa100")
    config = config.model_copy(update={"launcher": config.launcher.model_copy(update={"max_requeues": 10})})
    work = Work([{"updating": Cost(flops=312e12 * 18_000)}] * 2, torch.bfloat16, 0)
    lines = describe_time(work, config, job_seconds)
    assert lines[0] == ("time", "about 14 h, likely 10 to 20 h, or 80 to 160 GPU-hours")
    assert expected in lines[-1][1]


def test_samplers_take_all_rows_and_with_a_lag_work_beside_the_trainers(known, round_figures):
    config = config_of(*known[1:], "hardware=8xa100", "hardware.processes=3", "hardware.samplers=1")
    slow = rehearse(config, "none").needs.work.ends[1]
    assert slow["sampling"].flops == pytest.approx(3 * (flops(4 + 4 * 4, 0, 4) + flops(128, 128, 12)))
    assert slow["updating"].flops == pytest.approx(3 * 4 * flops(12 + 64, 64, 8))
    hour = Cost(flops=312e12 * 1800)
    work = Work([{"sampling": hour * 10, "updating": hour * 20}] * 2, torch.bfloat16, 0)
    lagged = config.model_copy(update={"algo": config.algo.model_copy(update={"lag": 1})})
    assert "30 to 60 h, or 90 to 180 GPU-hours" in describe_time(work, config, None)[0][1]
    assert "20 to 40 h, or 60 to 120 GPU-hours" in describe_time(work, lagged, None)[0][1]


def test_a_devices_speed_is_published_or_measured_or_unknown(small, monkeypatch):
    config = config_of(*small)

    def speed(dtype=torch.bfloat16, launcher="local", **hardware):
        changes = {"hardware": config.hardware.model_copy(update=hardware)}
        changes["launcher"] = config.launcher.model_copy(update={"name": launcher})
        device = device_of(config.model_copy(update=changes), dtype)
        return device if isinstance(device, str) else astuple(device)[1:3]

    assert speed(device="cuda", gpu="NVIDIA A100-SXM4-80GB") == (312e12, 2039e9)
    assert speed(device="cuda", gpu="GeForce RTX 4090") == (165e12, 1008e9)
    assert speed(torch.float32, device="cuda", gpu="v100") == (15.7e12, 900e9)
    assert "no figures for a1000" in speed(device="cuda", gpu="a1000")
    assert "can't be measured" in speed(launcher="slurm")
    monkeypatch.setattr(hours, "measured_flops", lambda dtype, _: 1600e9 / dtype.itemsize)
    assert speed(processes=2) == (400e9, assumptions.CPU_BYTES_A_SECOND / 2)


def test_a_dry_run_says_what_its_estimate_rests_on(cli, small):
    out = cli(*small, "dry_run=true").out
    for expected in ("time     about ", "25% to 100% of their limit", "just measured", "waiting for reward.custom"):
        assert expected in out
    assert "GPU-hours" not in out and "launcher.time" not in out
