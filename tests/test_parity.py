"""The fast update is TRL's update: the same loss, gradients and metrics on the same rollouts."""

import pytest
import torch
from trl import GRPOTrainer

import parity
import tiny
import user_rewards
from exp.algos.trl_bridge.update import PackedUpdate
from harness import DEVICE
from parity import REUSED, assert_same_update, ours, stock
from rig import build_trainer, whole_weights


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
    ],
)
def test_the_update_equals_stock_trls(settings, tmp_path, overrides):
    actual = ours(tmp_path, *settings, *overrides.split())
    assert actual["packs"] == ("algo.fast=false" not in overrides)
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


def test_groups_without_signal_skip_their_backward_pass_and_change_nothing(settings, tmp_path, monkeypatch):
    chosen, backward = [], PackedUpdate._backward
    monkeypatch.setattr(PackedUpdate, "_backward", lambda self, rows: chosen.append(len(rows)) or backward(self, rows))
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
def test_left_padding_does_not_change_log_probs(settings, tmp_path, fast, model_class):
    policy = tiny.save(tmp_path / "policy", tiny.causal_lm("llama" if model_class else "gpt2"))
    overrides = [f"model.path={policy}", f"algo.fast={fast}", f"model.model_class={model_class or 'null'}"]
    trainer = build_trainer(tmp_path, *settings, *overrides)
    trainer.choose_paths()
    assert trainer.passes.packs == (fast and not model_class)
    ids = torch.tensor([[0, 0, 0, 0, 1, 8, 9, 10, 11, 2], [1, 5, 6, 7, 8, 9, 10, 11, 2, 0]], device=DEVICE)
    with torch.no_grad():
        actual, _, _ = trainer._get_per_token_logps_and_entropies(trainer.model, ids, (ids != 0).long(), 3)
        for row, sequence, count in [(0, ids[0, 4:], 3), (1, ids[1, :-1], 2)]:
            alone = trainer.model(input_ids=sequence[None]).logits[0, :-1].log_softmax(-1)
            torch.testing.assert_close(actual[row, :count], alone.gather(-1, sequence[1:, None])[-count:, 0])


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
    batch = trainer._generate_and_score_completions([{"prompt": "a day"}] * 4)
    assert (batch["completion_mask"].sum(-1).tolist(), batch["num_items_in_batch"]) == ([2, 0, 1, 1], 4)
    assert trainer._metrics["train"]["completions/clipped_ratio"] == [0.25]


def test_an_outside_engines_log_probs_and_candidate_sets_reach_the_fast_update(settings, tmp_path, monkeypatch):
    """vLLM can't run here, but what it hands to the loss can."""

    def engine(self, prompt_ids, *_):
        ids = [parity.completion(prompt, row) for row, prompt in enumerate(prompt_ids)]
        return ids, [[-1.0] * len(row) for row in ids], [[[t, 0, 3][: 2 + t % 2] for t in row] for row in ids]

    monkeypatch.setattr(GRPOTrainer, "_generate_single_turn", engine)
    results = []
    for fast in (True, False):
        trainer = build_trainer(tmp_path, *settings, f"algo.fast={fast}")
        trainer.use_vllm = True
        results.append(parity.outcome(trainer, whole_weights(trainer)))
        assert trainer.passes.packs == fast
    assert "sampling/importance_sampling_ratio/mean" in results[0]["logs"][0]
    assert_same_update(*results)
    assert_same_logs(*results)


def test_vllm_gets_the_stop_settings_under_its_own_names(settings, tmp_path, monkeypatch):
    handed = {}
    monkeypatch.setattr("exp.config.trainer._PACKAGES", {})
    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", lambda **options: handed.update(options))
    stops = ["trainer.generation_kwargs.stop_strings=[good]", "trainer.generation_kwargs.eos_token_id=7"]
    build_trainer(tmp_path, *settings, "trainer.use_vllm=true", *stops)
    assert handed["generation_kwargs"] == {"stop": ["good"], "stop_token_ids": [2, 4, 7]}


@pytest.mark.parametrize("model_class", ["null", "tiny.SharpenedLlama"])
def test_the_self_check_tells_a_changed_head_from_rounding_in_bfloat16(settings, tmp_path, model_class):
    trainer = build_trainer(tmp_path, *settings, "model.dtype=bfloat16", f"model.model_class={model_class}")
    trainer.choose_paths()
    assert trainer.passes.packs == (model_class == "null")
