"""SFT, DPO and reward models: their losses, their records, and each stage on the one before."""

import io
import json
import math
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

import tiny
from exp.rewards.model import RewardModel
from harness import assert_same_run, final_weights, logged_steps, read
from loading import chat, write

CPU = torch.device("cpu")
PAIRS = [{"prompt": p, "chosen": "very " * (n % 3) + "good", "rejected": "so bad"} for n, p in enumerate(tiny.PROMPTS)]


@pytest.fixture
def stage(cli, policy, tmp_path):
    """A small run that must succeed. Returns its folder."""
    write(tmp_path / "pairs.jsonl", PAIRS)

    def call(algo, *overrides, name=None, status=0):
        settings = ["hardware=cpu", f"model.path={policy}", "dataset=file", "dataset.path=pairs.jsonl", f"algo={algo}"]
        call.last = cli(*settings, "dataset.eval_size=8", f"run_dir={name or algo}", *overrides)
        log = tmp_path / (name or algo) / "logs" / "rank0.log"
        assert call.last.status == status, call.last.err + (log.read_text()[-3000:] if log.exists() else "")
        return tmp_path / (name or algo)

    return call


def log_probs(model, prompt, reply):
    """Of the reply's tokens and its end."""
    tokenizer = tiny.tokenizer()
    start = len(tokenizer.apply_chat_template(chat(prompt), add_generation_prompt=True)["input_ids"])
    ids = torch.tensor(tokenizer.apply_chat_template(chat(prompt, reply))["input_ids"])
    with torch.no_grad():
        return model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None])[:, 0]


def means(folder, name):
    return [read(folder / "eval.json")[moment]["metrics"][name]["mean"] for moment in ("before", "after")]


def test_sfts_loss_is_on_the_reply_alone(stage):
    folder = stage("sft", "trainer.per_device_train_batch_size=32", "trainer.max_steps=1", "trainer.learning_rate=0.01")
    held_out = read(folder / "evals" / "before.jsonl")
    model, trained_on = tiny.causal_lm(), [p for p in PAIRS if p["prompt"] not in {row["prompt"] for row in held_out}]
    expected = -torch.cat([log_probs(model, pair["prompt"], pair["chosen"]) for pair in trained_on]).mean()
    assert logged_steps(folder)[0]["loss"] == pytest.approx(expected.item(), abs=1e-4)
    for row in held_out:
        assert row["metrics"]["loss"] == pytest.approx(
            -log_probs(model, row["prompt"], row["completion"]).mean().item(), abs=1e-5
        )
    before, after = means(folder, "loss")
    assert after < before


def test_sft_can_pack(stage):
    before, after = means(
        stage("sft", "trainer.packing=true", "trainer.max_length=40", "trainer.learning_rate=0.01"), "loss"
    )
    assert after < before


def test_dpo_starts_level_and_scores_by_the_reference(stage):
    folder = stage("dpo", "model.lora=null", "trainer.learning_rate=0.003", "trainer.beta=0.5")
    assert logged_steps(folder)[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert means(folder, "accuracy") == [0.5, 1]
    trained, row = (
        AutoModelForCausalLM.from_pretrained(folder / "final_model"),
        read(folder / "evals" / "after.jsonl")[0],
    )
    gains = [log_probs(model, row["prompt"], row["chosen"]).sum().item() for model in (trained, tiny.causal_lm())]
    assert row["scores"]["chosen"] == pytest.approx(0.5 * (gains[0] - gains[1]), abs=1e-4)


def assert_scores_as_in_training(folder):
    reward, rows = RewardModel(str(folder), device=CPU), read(folder / "evals" / "after.jsonl")
    for side in ("chosen", "rejected"):
        scores = reward([row["prompt"] for row in rows], [row[side] for row in rows])
        assert scores == pytest.approx([row["scores"][side] for row in rows], abs=1e-4)
    assert means(folder, "accuracy") == [0.5, 1]


@pytest.mark.parametrize(
    "overrides",
    [
        "algo.head_only=true trainer.max_length=9",
        "algo.input=text algo.append_eos=true",
        "model.lora=null algo.input=reply",
    ],
)
def test_a_reward_model_is_read_as_it_was_trained(stage, overrides):
    folder = stage("reward_model", "trainer.learning_rate=0.005", "trainer.num_train_epochs=3", *overrides.split())
    assert_scores_as_in_training(folder)
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(final_weights(folder)[name], tiny.causal_lm().state_dict()[name]) == ("head_only" in overrides)
    longer = [(len(row["chosen"]) > len(row["rejected"])) for row in read(folder / "evals" / "after.jsonl")]
    assert means(folder, "accuracy_of_longer")[1] == sum(longer) / 8


def test_an_encoder_keeps_its_new_layers_and_token_types(stage, tmp_path):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    tokenizer, config = (
        tiny.tokenizer(chat=False),
        AutoConfig.for_model("bert", vocab_size=25, initializer_range=0.3, **shape),
    )
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "token_type_ids"]
    path = tiny.save(tmp_path / "bert", AutoModelForMaskedLM.from_config(config), tokenizer)  # which has no pooler
    settings = [f"model.path={path}", "algo.input=pair", "trainer.learning_rate=0.005", "trainer.num_train_epochs=8"]
    assert_scores_as_in_training(stage("reward_model", *settings))


@pytest.mark.parametrize("algo", ["dpo", "reward_model"])
def test_a_pair_that_differs_only_past_the_limit_is_dropped_and_counted(stage, tmp_path, algo):
    late = [{**pair, "chosen": "so " * 30 + "good", "rejected": "so " * 30 + "bad"} for pair in PAIRS]
    write(tmp_path / "pairs.jsonl", PAIRS + late[:3])
    stage(algo, "trainer.max_length=20", "dry_run=true")
    reason = "rows longer than" if algo == "dpo" else "replies that are the same within"
    assert f"3 left out ({reason} trainer.max_length=20)" in stage.last.out
    write(tmp_path / "pairs.jsonl", late)
    stage(algo, "trainer.max_length=20", status=2)
    assert f"no rows to use. 40 left out: {reason}" in stage.last.err


@pytest.mark.parametrize("algo", ["sft", "dpo", "reward_model"])
def test_a_resumed_stage_equals_an_uninterrupted_one(stage, algo):
    settings = ["trainer.learning_rate=0.01", "trainer.lr_scheduler_type=constant", "model.lora.dropout=0.1"]
    settings += ["trainer.per_device_train_batch_size=5", "trainer.gradient_accumulation_steps=2"]
    whole = stage(algo, *settings, "trainer.max_steps=9", name="whole")
    for steps in (2, 4, 9):  # within an epoch, and at its short last step
        cut = stage(algo, *settings, f"trainer.max_steps={steps}")
    assert "from step 4" in stage.last.out
    assert_same_run(cut, whole, extended_at=(2, 4))


def test_each_stage_takes_the_folder_before_it(stage, cli, small, exp, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "user {{ message.content }} <end> we{% if add_output %} {{ message.output }} <end>{% endif %}"
    )
    tuned = stage("sft", "trainer.learning_rate=0.02", "trainer.num_train_epochs=12", "dataset.template=t.jinja")
    (tmp_path / "t.jinja").unlink()
    assert exp("generate", tuned, "--max-new-tokens", 9, "a day").out.strip().endswith("good")
    (tmp_path / "asked.txt").write_text("a day\nthe cats\na day")
    rows = list(map(json.loads, exp("generate", tuned, "--file", "asked.txt", "--max-new-tokens", 9).out.splitlines()))
    assert [(row["prompt"], row["stop"]) for row in rows] == [(p, "end_token") for p in ("a day", "the cats", "a day")]
    with Path("/dev/full").open("wb", buffering=0) as full, redirect_stdout(io.TextIOWrapper(full, write_through=True)):
        assert "prompt 1 can't be written (No space left" in exp("generate", tuned, "--file", "asked.txt").err
    judge = stage("reward_model", f"model.path={tuned}", "trainer.learning_rate=0.005", "trainer.num_train_epochs=3")
    assert_scores_as_in_training(judge)
    assert "holds a reward model" in exp("generate", judge, "a day").err
    on_both = [f"model.path={tuned}", "reward=[rm,custom]", f"reward.rm.path={judge}", "algo=ppo", "algo.critic=rm"]
    assert cli(*small, *on_both, "trainer.max_steps=1").status == 0


def test_generate_frames_a_prompt_as_its_dataset_did(stage, exp, tmp_path, monkeypatch):
    start = "\n\nHuman: {}\n\nAssistant: ".format
    write(
        tmp_path / "pairs.jsonl",
        [{s: start(pair["prompt"]) + pair[s] for s in ("chosen", "rejected")} for pair in PAIRS],
    )
    folder, seen = stage("sft", "dataset.format=text", "trainer.max_steps=1"), []
    monkeypatch.setattr(
        "exp.data.chat.templates.Plain.render", lambda self, prompt, reply=None: seen.append(prompt) or prompt
    )
    assert exp("generate", folder, "a day", "--max-new-tokens", 2).status == 0
    assert seen[-1] == "\n\nHuman: a day\n\nAssistant:"
    assert "lower --max-new-tokens" in exp("generate", folder, "a day", "--max-new-tokens", 200).err


def test_a_later_stage_is_safe_from_changes_to_an_earlier_one(stage):
    first = ["model.lora=null", "dataset.system_prompt=good"]
    tuned = stage("sft", *first, "trainer.max_steps=1")
    later = stage("dpo", f"model.path={tuned}", "trainer.max_steps=1")
    assert "system_prompt: good" in (later / "config.yaml").read_text()
    assert not (later / "final_model" / "adapter_config.json").exists()
    stage("sft", *first, "trainer.max_steps=2")
    stage("dpo", f"model.path={tuned}", "trainer.max_steps=2", status=2)
    assert "model.path had been trained for 1 steps" in stage.last.err


def test_a_reply_that_its_teacher_didnt_finish_is_never_learnt_and_gets_no_end_token_when_rejected(stage, tmp_path):
    stops = [{"chosen_stop": "length" if n < 3 else "end_token", "rejected_stop": "length"} for n in range(len(PAIRS))]
    write(tmp_path / "pairs.jsonl", [pair | stop for pair, stop in zip(PAIRS, stops, strict=True)])
    stage("dpo", "dry_run=true")
    assert "3 left out (replies that were cut when they were sampled)" in stage.last.out
    assert "good<end>'" in stage.last.out and "so bad'" in stage.last.out


def test_unfinished_replies_are_learnt_on_request_with_no_end_token(stage, tmp_path):
    write(tmp_path / "pairs.jsonl", [pair | {"chosen_stop": "length"} for pair in PAIRS])
    stage("sft", "dry_run=true", status=2)
    assert "replies that were cut when they were sampled" in stage.last.err
    stage("sft", "algo.keep_unfinished=true", "dry_run=true")
    assert "good'" in stage.last.out and "good<end>'" not in stage.last.out


@pytest.mark.parametrize("settings", ["dpo", "dpo model.gradient_checkpointing=true", "sft model.lora.dropout=0.5"])
def test_lean_passes_learn_what_trls_own_do(stage, monkeypatch, settings):
    arguments = [*settings.split(), "trainer.max_steps=3", "trainer.learning_rate=0.01", "trainer.logging_steps=1"]
    lean = logged_steps(stage(*arguments, name="lean"))
    monkeypatch.setattr("exp.algos.offline.lean.lean_layers", nullcontext)
    monkeypatch.setattr("exp.algos.offline.trainers.scoring_only_labels", nullcontext)
    for ours, theirs in zip(lean, logged_steps(stage(*arguments, name="stock")), strict=True):
        for name in ("loss", "grad_norm", "entropy", "mean_token_accuracy"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("settings", ["model.dtype=bfloat16", "model.dtype=bfloat16 model.lora=null"])
def test_dpo_starts_exactly_level_in_bfloat16(stage, settings):
    (first,) = logged_steps(stage("dpo", *settings.split(), "trainer.max_steps=1"))
    assert first["rewards/chosen"] == first["rewards/rejected"] == 0
