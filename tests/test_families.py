"""Today's families of models train as text models, and are saved as they were trained."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import families
import tiny
from as_trained import IDS, assert_saved_as_trained, loader, logits, recording
from exp.models.classifier import ClassifierLoader
from exp.models.policy import PolicyLoader
from exp.models.precision import takes_flash_attention
from exp.models.source import find_source
from harness import TORCHRUN, execute, final_weights, logged_steps
from loading import write

GRPO = [
    "trainer.max_steps=2",
    "trainer.learning_rate=0.01",
    "trainer.beta=0.1",
    "eval.samples=1",
    "dataset.eval_size=2",
]
QUICK = ("qwen3_next", "gemma4", "mistral3")
KINDS = {"lora": "model.lora.r=16", "whole": "model.lora=null"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return {family: families.save(folder / family, family) for family in families.FAMILIES}


@pytest.fixture(autouse=True)
def recorded():
    with recording():
        yield


@pytest.fixture
def stage(cli, policy, tmp_path):
    write(tmp_path / "pairs.jsonl", [{"prompt": p, "chosen": "good", "rejected": "so bad"} for p in tiny.PROMPTS[:12]])

    def call(algo, model, *overrides):
        data = ["dataset=file", "dataset.path=pairs.jsonl", "dataset.eval_size=2"]
        data.append(f"model.tokenizer={policy}")  # beside Qwen 3.5's config, transformers would read it as Qwen's
        steps = ["trainer.max_steps=2", "trainer.learning_rate=0.01"]
        result = cli(
            "hardware=cpu", f"algo={algo}", f"model.path={model}", *data, *steps, f"run_dir={algo}", *overrides
        )
        assert result.status == 0, result.err
        return tmp_path / algo

    return call


def check(run, saved, family):
    auto_class = AutoModelForImageTextToText if family == "mistral3" else AutoModelForCausalLM
    assert_saved_as_trained(run, saved[family], auto_class)


@pytest.mark.parametrize(
    "family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in families.FAMILIES]
)
def test_grpo_with_lora(run, saved, family):
    folder = run(*GRPO, f"model.path={saved[family]}")
    check(folder, saved, family)
    assert not [name for name in final_weights(folder) if "vision" in name or "audio" in name or "projector" in name]
    assert [row["kl"] > 1e-7 for row in logged_steps(folder)] == [False, True]


@pytest.fixture(scope="module")
def on_two_ranks(small, saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranked")
    scenarios = {
        f"{family}-{kind}": [*small, *GRPO, f"model.path={path}", setting, "hardware/deepspeed=none"]
        for family, path in saved.items()
        for kind, setting in KINDS.items()
    }
    scenarios |= {  # last: once accelerate has had DeepSpeed, it keeps it
        f"{family}-zero3": [*scenarios[f"{family}-lora"], "hardware/deepspeed=zero3"] for family in saved
    }
    result = execute(json.dumps(scenarios), launcher=TORCHRUN, module="as_trained", cwd=folder)
    assert result.returncode == 0, result.stdout[-1000:] + result.stderr[-6000:]
    return folder


@pytest.mark.slow
@pytest.mark.xdist_group("families")  # so that one worker makes the one launch
@pytest.mark.parametrize("kind", [*KINDS, "zero3"])
@pytest.mark.parametrize("family", families.FAMILIES)
def test_grpo_on_two_ranks(on_two_ranks, saved, family, kind):
    check(on_two_ranks / f"{family}-{kind}", saved, family)


@pytest.mark.slow
@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_other_algorithm(run, stage, saved, family):
    path = saved[family]
    check(run(*GRPO, f"model.path={path}", "model.lora=null", name="whole"), saved, family)
    check(stage("dpo", path, "export.merge=true"), saved, family)
    ppo = ["algo=ppo", "algo.critic=policy", "trainer.num_ppo_epochs=1", *(s for s in GRPO if "beta" not in s)]
    check(run(*ppo, f"model.path={path}", name="ppo"), saved, family)
    check(sft := stage("sft", path), saved, family)
    stage("dpo", sft, "dry_run=true", "run_dir=null")
    stage("reward_model", sft, "dry_run=true")
    for start in (path, sft):
        trained = stage("reward_model", start)
        model = ClassifierLoader(find_source("rm", str(trained)), None, torch.device("cpu")).load("float32")
        assert logits(model).abs().item() > 1e-3
        torch.testing.assert_close(logits(model), torch.load(trained / "trained.pt"), atol=5e-5, rtol=0)
        shutil.rmtree(trained)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gpt_oss", "reaches 8 layers: q_proj, k_proj, v_proj, o_proj; not embed_tokens, routers, experts, lm_head\n"),
        ("mixtral", "reaches 12 layers: q_proj, k_proj, v_proj, o_proj, routers, experts; not embed_tokens, lm_head\n"),
        ("gemma3", "as a text model, without vision_tower, multi_modal_projector\n"),
        ("mistral3", "reaches 14 layers"),
    ],
)
def test_the_plan_says_what_lora_reached(cli, small, saved, family, expected):
    result = cli(*small, f"model.path={saved[family]}", "dry_run=true")
    assert (result.status, expected in result.out) == (0, True), result.out + result.err


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_began_with_trainable_towers_goes_on_with_them(run, saved, monkeypatch, kind):
    settings = [*GRPO, f"model.path={saved['gemma3']}", KINDS[kind]]
    with monkeypatch.context() as earlier:
        earlier.setattr(PolicyLoader, "freezes_towers", False)
        earlier.setattr(PolicyLoader, "is_multimodal", False)
        run(*settings)
    folder = run(*settings, "trainer.max_steps=3")
    assert [row["step"] for row in logged_steps(folder)] == [1, 2, 3]


def test_an_adapter_that_was_made_with_the_towers_is_not_passed_over(saved, tmp_path):
    settings = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = get_peft_model(AutoModelForImageTextToText.from_pretrained(saved["qwen3_5"]), settings)
    adapted.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(loader(tmp_path).load_start()), logits(adapted), atol=5e-5, rtol=0)


def test_a_model_released_in_fp8_trains_dequantized(tmp_path):
    model = tiny.causal_lm()
    weights = dict(model.state_dict())
    for name in [name for name in weights if name.endswith("proj.weight")]:
        small = (weights[name] * 4).to(torch.float8_e4m3fn)
        model.get_parameter(name).data = small.float() / 4
        weights |= {name: small, f"{name}_scale_inv": torch.full([size // 16 for size in small.shape], 0.25)}
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    model.save_pretrained(tmp_path, state_dict=weights)
    tiny.tokenizer().save_pretrained(tmp_path)
    trainable = loader(tmp_path).load_trainable()
    torch.testing.assert_close(logits(trainable), logits(model), atol=1e-2, rtol=0)
    trainable(IDS, labels=IDS).loss.backward()
    assert all(weight.grad.any() for name, weight in trainable.named_parameters() if "lora_B" in name)


def test_flash_attention_is_chosen_only_for_models_that_it_serves(saved):
    wide_heads = tiny.causal_lm(head_dim=512)
    models = [tiny.causal_lm(), loader(saved["gpt_oss"]).load_start(), wide_heads]
    assert list(map(takes_flash_attention, models)) == [True, False, False]


def test_lora_leaves_out_a_router_that_is_a_linear_layer(run, tmp_path):
    folder = run(*GRPO, f"model.path={tiny.save(tmp_path / 'phi', tiny.causal_lm('phimoe', num_local_experts=2))}")
    assert {name.split(".")[-3] for name in final_weights(folder)} >= {"q_proj", "o_proj"}
    assert not [name for name in final_weights(folder) if "router" in name]
