"""The fast update is TRL's update: the same loss, gradients and metrics on the same rollouts."""

import re

import pytest
import torch

import families
import parity
import tiny
import user_rewards
from exp.rollout.packing import Tokens
from exp.training.passes import Passes
from harness import DEVICE
from parity import REUSED, assert_same_update, ours, stock
from rig import build_trainer, collect

VESPO = "trainer.vespo_k_pos=1 trainer.vespo_lambda_pos=5 trainer.vespo_k_neg=6 trainer.vespo_lambda_neg=1"
ADAPTIVE = "trainer.entropy_target=9 trainer.entropy_coef_delta=0.3 trainer.entropy_coef_max=0.4"
SYNC = "trainer.ref_model_sync_steps=1 trainer.ref_model_mixup_alpha=0.3"


@pytest.fixture
def settings(small):
    return [*small, *parity.SETTINGS]


def assert_same_logs(actual, expected):
    assert len(actual["logs"]) == len(expected["logs"]) > 0
    for mine, theirs in zip(actual["logs"], expected["logs"], strict=True):
        assert mine == pytest.approx(theirs, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    "overrides",
    [
        *(f"trainer.loss_type={loss} {REUSED}" for loss in "grpo dapo bnpo dr_grpo cispo sapo luspo vespo".split()),
        f"trainer.loss_type=grpo trainer.importance_sampling_level=sequence {REUSED}",
        "trainer.beta=0 trainer.temperature=0.7",
        "trainer.beta=0.5 model.lora=null",
        "trainer.beta=0.5 model.gradient_checkpointing=true",
        "model.lora=null model.gradient_checkpointing=true algo.token_budget=1000",
        "trainer.gradient_accumulation_steps=1 trainer.steps_per_generation=3 trainer.max_steps=4",
        "trainer.gradient_accumulation_steps=4 trainer.steps_per_generation=2",
        "trainer.entropy_coef=0.1 trainer.use_adaptive_entropy=true trainer.entropy_target=9 trainer.beta=0",
        f"trainer.mask_truncated_completions=true trainer.off_policy_mask_threshold=0.001 {REUSED}",
        "trainer.scale_rewards=batch trainer.pad_to_multiple_of=8",
        "algo.fast=false",
        f"trainer.epsilon_high=0.01 trainer.delta=1.005 trainer.use_bias_correction_kl=false trainer.beta=0.5 {REUSED}",
        f"trainer.loss_type=cispo trainer.epsilon_high=1.005 trainer.importance_sampling_level=sequence {REUSED}",
        f"trainer.loss_type=sapo trainer.sapo_temperature_pos=3 trainer.sapo_temperature_neg=9 {REUSED}",
        f"trainer.loss_type=vespo {VESPO} {REUSED}",
        "trainer.scale_rewards=none trainer.generation_batch_size=16 trainer.max_steps=3",
        "trainer.multi_objective_aggregation=normalize_then_sum",
        # A group's first tokens have equal entropies. A quantile that falls among them leaves the choice to rounding.
        "trainer.top_entropy_quantile=0.6 trainer.entropy_coef=0.2 trainer.loss_type=bnpo",
        f"trainer.use_adaptive_entropy=true {ADAPTIVE} trainer.loss_type=grpo trainer.max_steps=3",
        f"model.lora=null trainer.beta=0.5 trainer.sync_ref_model=true {SYNC} trainer.max_steps=3",
        "model.gradient_checkpointing=true trainer.activation_checkpointing_kwargs.use_reentrant=true",
        "algo.fast=false trainer.pad_to_multiple_of=8 trainer.mask_truncated_completions=true",
        "trainer.neftune_noise_alpha=5 trainer.beta=0 trainer.num_generations=8",
        "trainer.cast_lm_head_to_fp32=true trainer.logging_steps=2",
    ],
)
def test_the_update_equals_stock_trls(settings, tmp_path, overrides):
    actual = ours(tmp_path, *settings, *overrides.split())
    assert actual["packs"] == (not re.search("fast=false|top_entropy|neftune", overrides))
    expected = stock(tmp_path, actual["start"], *settings, *overrides.split())
    assert_same_update(actual, expected)
    assert_same_logs(actual, expected)


@pytest.mark.parametrize("kind", ["qwen3", "gpt2"])
def test_other_shapes(settings, tmp_path, kind):
    policy = tiny.save(tmp_path / "policy", tiny.causal_lm(kind))
    # One prompt a batch, so that stock TRL has no left padding to get wrong on GPT-2.
    overrides = [*settings, f"model.path={policy}", "trainer.num_generations=8", "trainer.beta=0.5"]
    actual = ours(tmp_path, *overrides)
    assert actual["packs"]
    expected = stock(tmp_path, actual["start"], *overrides)
    assert_same_update(actual, expected)
    assert_same_logs(actual, expected)


@pytest.mark.parametrize("overrides", ["", "trainer.router_aux_loss_coef=0.5 trainer.mask_truncated_completions=true"])
def test_the_experts_balancing_loss(settings, tmp_path, overrides):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.1}
    policy = tiny.save(tmp_path / "policy", tiny.causal_lm("qwen3_moe", **experts))
    overrides = [*settings, f"model.path={policy}", "model.lora=null", *overrides.split()]
    actual = ours(tmp_path, *overrides)
    expected = stock(tmp_path, actual["start"], *overrides)
    assert actual["packs"] and actual["logs"][0]["aux_loss"] > 1
    assert_same_update(actual, expected)
    assert_same_logs(actual, expected)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_sinks_and_linear_attention(settings, policy, tmp_path, family):
    model = tiny.causal_lm(
        family, **{**families.FAMILIES[family][1], **({"sliding_window": 4} if "oss" in family else {})}
    )
    model.save_pretrained(tmp_path / "policy")
    overrides = [*settings, f"model.path={tmp_path / 'policy'}", f"model.tokenizer={policy}", "model.lora=null"]
    passes = []
    actual = ours(tmp_path, *overrides, inspect=lambda trainer: passes.append(trainer.passes))
    assert (passes[0].packs, passes[0].micro_batch is None) == (family == "gpt_oss", family != "gpt_oss")
    padded = ours(tmp_path, *overrides, "algo.fast=false")
    assert_same_update(actual, padded)
    assert_same_logs(actual, padded)


@pytest.mark.slow
def test_a_compiled_model(settings, tmp_path):
    overrides = [*settings, "trainer.max_steps=1", "trainer.beta=0"]
    actual = ours(tmp_path, *overrides, "trainer.torch_compile=true", "trainer.torch_compile_backend=aot_eager")
    expected = stock(tmp_path, actual["start"], *overrides)
    assert_same_update(actual, expected)
    assert_same_logs(actual, expected)


def test_gdpo_over_two_rewards(settings, tmp_path):
    second = [
        "reward=[custom,length]",
        "reward.length.weight=0.5",
        "trainer.multi_objective_aggregation=normalize_then_sum",
    ]

    def length(completion_ids, **_):
        return [-len(ids) / 100 for ids in completion_ids]

    actual = ours(tmp_path, *settings, *second)
    expected = stock(tmp_path, actual["start"], *settings, *second, more_rewards={length: 0.5})
    assert_same_update(actual, expected)
    assert_same_logs(actual, expected)


def test_groups_without_signal_skip_their_backward_pass_and_change_nothing(settings, tmp_path, monkeypatch):
    chosen, backward = [], Passes.backward
    monkeypatch.setattr(Passes, "backward", lambda *given: chosen.append(len(given[3])) or backward(*given))
    overrides = [*settings, "trainer.beta=0", "trainer.optim=adamw_torch", "trainer.adam_epsilon=1"]
    overrides += ["reward.custom.function=user_rewards.fading"]
    actual = ours(tmp_path, *overrides)
    assert chosen == [4, 0]
    expected = stock(tmp_path, actual["start"], *overrides, reward=user_rewards.fading)
    assert_same_update(actual, expected)
    assert_same_logs(actual, expected)


@pytest.mark.parametrize("value", [0.35, 100.1])
def test_equal_rewards_are_exactly_no_signal(settings, tmp_path, value):
    constant = ["reward.custom.function=user_rewards.constant", f"reward.custom.kwargs.value={value}"]
    sizes = ["trainer.num_generations=7", "trainer.per_device_train_batch_size=7"]
    result = ours(tmp_path, *settings, *constant, *sizes, "trainer.beta=0")
    assert all(not change.any() for change in result["change"].values())
    assert result["logs"][0]["frac_reward_zero_std"] == 1


def test_the_cut_into_micro_batches_changes_nothing(settings, tmp_path):
    first, *others = (
        ours(
            tmp_path,
            *settings,
            f"trainer.per_device_train_batch_size={size}",
            f"trainer.gradient_accumulation_steps={8 // size}",
        )
        for size in (8, 2, 1)
    )
    for other in others:
        assert_same_update(other, first)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("model_class", [None, "tiny.SharpenedLlama"])
def test_padding_does_not_change_log_probs(settings, tmp_path, fast, model_class):
    policy = tiny.save(tmp_path / "policy", tiny.causal_lm("llama" if model_class else "gpt2"))
    overrides = [f"model.path={policy}", f"algo.fast={fast}", f"model.model_class={model_class or 'null'}"]
    trainer = build_trainer(tmp_path, *settings, *overrides)
    trainer.choose_paths()
    assert trainer.passes.packs == (fast and not model_class)
    rows = [Tokens((1, 8, 9), (10, 11, 2)), Tokens((1, 5, 6, 7, 8, 9, 10), (11, 2))]
    for number, scores in trainer.passes.score(trainer.model, rows).items():
        sequence = torch.tensor(rows[number].prompt_ids + rows[number].completion_ids, device=DEVICE)
        alone = trainer.model(input_ids=sequence[None]).logits[0, :-1].log_softmax(-1).gather(-1, sequence[1:, None])
        torch.testing.assert_close(scores.log_probs, alone[-len(rows[number].completion_ids) :, 0])


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(("kind", "lora"), [("llama", "model.lora.dropout=0.1"), ("gpt2", "model.lora=null")])
def test_dropout_leaves_the_first_kl_at_0_and_the_ratio_at_1(settings, tmp_path, kind, lora, fast):
    rates = {"attention_dropout": 0.1} if kind == "llama" else {"attn_pdrop": 0.1, "resid_pdrop": 0.1}
    policy = tiny.save(tmp_path / "policy", tiny.causal_lm(kind, **rates))
    overrides = [f"model.path={policy}", lora, f"algo.fast={fast}", "trainer.num_iterations=2", "trainer.epsilon=1e-5"]
    first = ours(tmp_path, *settings, *overrides)["logs"][0]
    assert (first["kl"], first["clip_ratio/region_mean"]) == (pytest.approx(0, abs=1e-9), 0)


@pytest.mark.parametrize(
    ("override", "note"),
    [
        ("trainer.top_entropy_quantile=0.5", "the stock update is used: trainer.top_entropy_quantile"),
        (
            "trainer.generation_kwargs.typical_p=0.5",
            "the stock sampler is used: only transformers' generate has typical_p",
        ),
        ("model.model_class=tiny.MasklessLlama", "the stock path is used: the model doesn't pass"),
    ],
)
def test_what_the_fast_path_cannot_serve_says_why_in_one_line(cli, small, override, note):
    result = cli(*small, override)
    assert result.status == 0, result.err
    assert [note in line for line in result.out.splitlines() if "stock" in line] == [True]


def test_a_stop_string_is_not_a_truncation(settings, tmp_path):
    overrides = ["trainer.generation_kwargs.stop_strings=[good]", "trainer.mask_truncated_completions=true"]
    replies = [[9, 8], [9] * 6, [2], [8]]  # 8 is "good"
    trainer = build_trainer(tmp_path, *settings, *overrides, completions=lambda _, row: replies[row])
    trainer.model.train()
    batch = collect(trainer, [{"prompt": "a day"}] * 4)
    assert (batch.mask.sum(-1).tolist(), batch.mean_length.sum()) == ([2, 0, 1, 1], 4)
    assert trainer.unlogged["completions/clipped_ratio"] == [0.25]


@pytest.mark.parametrize("model_class", ["null", "tiny.SharpenedLlama"])
def test_the_self_check_tells_a_changed_head_from_rounding_in_bfloat16(settings, tmp_path, model_class):
    trainer = build_trainer(tmp_path, *settings, "model.dtype=bfloat16", f"model.model_class={model_class}")
    trainer.choose_paths()
    assert trainer.passes.packs == (model_class == "null")
