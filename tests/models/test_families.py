"""Today's families of models train as text models, and are saved as they were trained."""

import copy
import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import families
import tiny
from as_trained import IDS, assert_saved_as_trained, loader, logits, recording
from exp.algos.soup.ingredients import read_ingredients
from exp.algos.soup.mixing import mix
from exp.config.schema import Lora
from exp.models.classifier import ClassifierLoader
from exp.models.lora import copied_bytes
from exp.models.policy import PolicyLoader
from exp.models.precision import takes_flash_attention
from exp.models.source import find_source
from exp.rollout.fast_layers import folded_experts
from harness import TORCHRUN, complete, execute, final_weights, logged_steps
from loading import write

GRPO = [
    "trainer.max_steps=2",
    "trainer.learning_rate=0.01",
    "trainer.beta=0.1",
    "eval.samples=1",
    "dataset.eval_size=2",
]
QUICK = ("qwen3_next", "gemma4", "mistral3", "gpt_oss")
MIXTURES = ("qwen3_5_moe", "qwen3_next", "gpt_oss", "qwen3_moe", "mixtral")
ALL_SHARDED = ["hardware/deepspeed=zero3", "hardware.deepspeed.zero_optimization.stage3_param_persistence_threshold=0"]
SHARDED_STAGES = [("gpt_oss", "sft"), ("gpt_oss", "dpo"), ("gemma3", "sft"), ("gemma3", "dpo")]  # untied, and tied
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
    if family in MIXTURES:
        before, after = (dict(loader(path).load_start().named_parameters()) for path in (saved[family], run))
        experts = [name for name in before if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]
        assert experts and not [name for name in experts if torch.equal(before[name], after[name])]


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
    write(folder / "pairs.jsonl", [{"prompt": p, "chosen": "good", "rejected": "so bad"} for p in tiny.PROMPTS])
    offline = ["hardware=cpu", "dataset=file", f"dataset.path={folder}/pairs.jsonl", *GRPO[:2], "dataset.eval_size=2"]
    scenarios |= {  # these also train the rows of the token that ends a turn
        f"{family}-{algo}": [*offline, f"algo={algo}", f"model.path={saved[family]}", *ALL_SHARDED]
        for family, algo in SHARDED_STAGES
    }
    scenarios["gpt_oss-tokens"] = [*scenarios["gpt_oss-lora"], *ALL_SHARDED, "model.lora.tokens=['<end>']"]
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
@pytest.mark.xdist_group("families")
@pytest.mark.parametrize(("family", "kind"), [*SHARDED_STAGES, ("gpt_oss", "tokens")])
def test_experts_and_the_end_of_a_turn_train_under_zero3(on_two_ranks, saved, family, kind):
    check(folder := on_two_ranks / f"{family}-{kind}", saved, family)
    before, after = (loader(path).load_start().lm_head.weight for path in (saved[family], folder))
    assert (before != after).any(1).nonzero().tolist() == [[tiny.SPECIAL.index("<end>")]]


def trained_experts(path):
    adapted = loader(path).load_trainable()
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        torch.nn.init.normal_(weight, std=0.1)
    return adapted


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_the_sampler_folds_the_experts_adapter_in_once_and_takes_it_out_again(saved, family, monkeypatch):
    adapted = trained_experts(saved[family])
    expected, before = logits(adapted), copy.deepcopy(adapted.state_dict())
    with torch.no_grad(), folded_experts(adapted):
        monkeypatch.setattr(torch, "baddbmm", None)  # with which peft would add it again
        torch.testing.assert_close(logits(adapted), expected, atol=5e-5, rtol=0)
    torch.testing.assert_close(adapted.state_dict(), before, rtol=0, atol=0)


def test_a_soup_of_the_experts_adapters_is_the_average_of_their_weights(saved, tmp_path):
    for name in "ab":
        trained_experts(saved["gpt_oss"]).save_pretrained(tmp_path / name)
    config = complete("hardware=cpu", f"model.path={saved['gpt_oss']}")
    mix(read_ingredients([tmp_path / "a", tmp_path / "b"], config), [0.25, 0.75], tmp_path / "soup")
    a, b, soup = (loader(tmp_path / name).load_start().state_dict() for name in ("a", "b", "soup"))
    torch.testing.assert_close(dict(soup), {name: 0.25 * a[name] + 0.75 * b[name] for name in a})


def test_the_experts_copies_count_toward_memory(saved):
    adapted = loader(saved["gpt_oss"]).load_trainable()
    gate_up, down = 4 * (4 * 32 * 96), 4 * (4 * 48 * 32)  # bytes, in each of two layers
    assert copied_bytes(adapted, recomputes=False) == 2 * (gate_up + down) + gate_up
    assert copied_bytes(loader(saved["gpt_oss"], lora=Lora(experts=False)).load_trainable(), False) == 0


def test_dropout_goes_to_the_layers_beside_the_experts(saved):
    adapted = loader(saved["gpt_oss"], lora=Lora(dropout=0.1)).load_trainable()
    assert [layer.p for layer in adapted.modules() if isinstance(layer, torch.nn.Dropout)] == [0.1] * 8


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
        ("gpt_oss", "reaches 10 layers: q_proj, k_proj, v_proj, o_proj, experts; not embed_tokens, routers, lm_head\n"),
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
