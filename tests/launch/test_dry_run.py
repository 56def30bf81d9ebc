"""`dry_run=true`, `exp fetch`, DeepSpeed's files, and what is frozen at submission."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec

import httpx
import pytest
import torch
import transformers
from datasets import Dataset
from huggingface_hub.errors import GatedRepoError
from peft import LoraConfig, get_peft_model
from safetensors.torch import load, save_file
from transformers import AutoModelForCausalLM, PreTrainedModel

import tiny
from exp.config.deepspeed import deepspeed_json
from exp.launch.hardware import declared_machine
from exp.launch.rehearsal import rehearse
from exp.models.stand_in_tokenizer import StandInTokenizer
from exp.runs.modules import FROZEN_VARIABLE, freeze, with_frozen_templates
from harness import complete, compose

QWEN_7B = {
    **{"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064},
    **{"num_attention_heads": 28, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 32768},
}
PARAMETERS_7B = 7_615_616_512  # as its makers count them


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Qwen2.5-7B's config, and a file of weights that is all header."""
    folder = tmp_path_factory.mktemp("large")
    config = tiny.config("qwen2", **QWEN_7B, dtype="bfloat16", tie_word_embeddings=False)
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).state_dict()
    header, end = {}, 0
    for name, weight in weights.items():
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [end, end := end + 2 * weight.numel()]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)  # a hole, which takes no room
    return folder


def needs_of(*overrides):
    return rehearse(complete(*overrides, machine=declared_machine(compose(*overrides).hardware)), "functions").needs


def test_the_recipe_is_shown_as_each_model_will_read_it_and_no_run_is_made(cli, large, policy, tmp_path):
    Dataset.from_dict({"prompt": [f"{a} {b}" for a in tiny.WORDS for b in tiny.WORDS]}).save_to_disk("data")
    judge = tiny.save(tmp_path / "judge", tiny.classifier())
    paths = [f"model.path={large}", f"model.tokenizer={policy}", f"reward.rm.path={judge}", "dataset.path=data"]
    choices = ["trainer.save_strategy=no", "model.lora.r=8", "hardware/deepspeed=zero3"]
    result = cli("experiment=rm_grpo", *paths, "dry_run=true", *choices)
    assert result.status == 0, result.err
    for expected in ("8 x a100", "64 prompts x 8 samples", "policy reads '<s> user", "rm reads '<s> user", "rm gives"):
        assert expected in result.out
    assert '"stage": 3' in result.out
    assert {path.name for path in tmp_path.iterdir()} == {"data", "judge"}


def test_the_estimate_follows_zeros_arithmetic(small, large):
    settings = [*small[1:], f"model.path={large}", "model.lora=null", "hardware=8xa100", "scale=quick"]
    stage_1, stage_3, offloaded = (
        needs_of(*settings, f"hardware/deepspeed={name}") for name in ("zero1", "zero3", "zero3_offload")
    )
    per_weight = {"weights": 2, "reference": 2, "gradients": 2, "optimizer": 16}
    for part, size in per_weight.items():
        assert stage_3.resident[part] == size * PARAMETERS_7B / 8
        assert stage_1.resident[part] == size * PARAMETERS_7B / (8 if part == "optimizer" else 1)
    assert stage_3.sampling["gathered weights"] == 2 * PARAMETERS_7B
    assert offloaded.offloaded == 22 * PARAMETERS_7B / 8


def test_a_run_that_will_not_fit_is_told_what_to_change(cli, small, large):
    result = cli(*small[1:], f"model.path={large}", "model.lora=null", "hardware=1x4090", "dry_run=true")
    assert result.status == 2
    assert "has 25.8" in result.err and "hardware/deepspeed=zero3_offload" in result.err


def test_the_check_before_a_submission_loads_no_weights(small, tmp_path, monkeypatch):
    judge = tiny.save(tmp_path / "judge", tiny.classifier())
    load = PreTrainedModel.from_pretrained.__func__

    def from_shapes_alone(cls, path, **options):
        assert path is None and all(weight.is_meta for weight in options["state_dict"].values())
        return load(cls, path, **options)

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(from_shapes_alone))
    needs = needs_of(*small, "algo=ppo", "algo.critic=rm", "reward=[rm,custom]", f"reward.rm.path={judge}")
    assert needs.resident["reward models"] == 4 * sum(map(torch.numel, tiny.classifier().parameters()))
    assert needs.resident["critic"] > 0


def test_a_dry_sweep_checks_every_job_and_makes_no_folder(cli, small, tmp_path):
    result = cli("-m", *small, "dry_run=true", "trainer.num_generations=3,4")
    assert (result.status, result.out.count("dry run passed"), list(tmp_path.iterdir())) == (2, 1, [])


def test_only_a_dry_run_does_without_weights(cli, exp, small, policy, tmp_path):
    shutil.copytree(policy, tmp_path / "empty", ignore=shutil.ignore_patterns("*.safetensors"))
    result = cli(*small, "model.path=empty", "dry_run=true")
    assert result.status == 0, result.err
    assert "lacking  the weights of" in result.out and "the tokenizer of" not in result.out
    assert "the names and shapes of the missing weights" in result.out.splitlines()[-1]
    assert "has no weights" in cli(*small, "model.path=empty").err
    assert "has no weights" in exp("fetch", *small, "model.path=empty").err


@pytest.mark.parametrize(
    "overrides",
    [
        "algo=ppo algo.critic=rm reward=[rm,custom] reward.rm.path=rm",
        "algo=distill algo.teacher={policy} model.special_tokens.pad_token=PAD",
        "algo=eval reward=[judge,custom] reward.judge.path=bare reward.judge.rubric=Kind",
        "env=tools env.functions=[user_environments.add]",
    ],
)
def test_a_config_alone_is_enough(cli, small, policy, tmp_path, overrides):
    tiny.config("qwen2", **QWEN_7B, dtype="bfloat16").save_pretrained(tmp_path / "bare")
    tiny.config(num_labels=1).save_pretrained(tmp_path / "rm")
    result = cli(
        *small[1:], "hardware=8xa100", "model.path=bare", *overrides.format(policy=policy).split(), "dry_run=true"
    )
    assert result.status == 0, result.err
    for expected in ("lacking  the tokenizer of", "lacking  the weights of", "GPU-hours", "custom gives"):
        assert expected in result.out
    assert "the chat template, special tokens and counts of tokens" in result.out.splitlines()[-1]


@pytest.mark.parametrize(("algo", "loss"), [("sft", "nll"), ("dpo", "sigmoid"), ("reward_model", "Bradley-Terry")])
def test_given_replies_are_planned_from_a_config_alone(cli, tmp_path, algo, loss):
    tiny.config().save_pretrained(tmp_path / "bare")
    Dataset.from_list([{"prompt": p, "chosen": "good", "rejected": "bad"} for p in tiny.PROMPTS]).save_to_disk("data")
    result = cli(f"algo={algo}", "hardware=cpu", "model.path=bare", "dataset=file", "dataset.path=data", "dry_run=true")
    assert result.status == 0, result.err
    assert f"loss     {loss}" in result.out and "time     about" in result.out
    assert ("kl       weight 0.1 (trainer.beta)" in result.out) == (algo == "dpo")


def test_a_broken_tokenizer_gets_no_stand_in(cli, small, policy, tmp_path):
    (shutil.copytree(policy, tmp_path / "broken") / "tokenizer.json").write_text("{")
    result = cli(*small, "model.path=broken", "dry_run=true")
    assert (result.status, "can't load" in result.err) == (2, True), result.err


def test_the_stand_in_counts_like_a_tokenizer_and_loses_nothing():
    tokenizer, text = StandInTokenizer(), "Understanding 2024 is hard,  naïve 🙂\n<|im_end|>"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.tokenize("Write a short answer.") == ["Write", " a", " short", " answer", "."]


def test_a_gated_model_whose_config_is_in_the_cache(cli, small, tmp_path, monkeypatch):
    cached = tmp_path / "hub" / "models--maker--gated"
    tiny.config().save_pretrained(cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    download = transformers.utils.hub.hf_hub_download

    def refuse(*arguments, local_files_only=False, **options):
        if not local_files_only:
            raise GatedRepoError("401", response=httpx.Response(401, request=httpx.Request("HEAD", "http://127.0.0.1")))
        return download(*arguments, local_files_only=True, **options)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr("transformers.utils.hub.is_offline_mode", lambda: False)
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", refuse)
    result = cli(*small, "model.path=maker/gated", "dry_run=true")
    assert (result.status, "lacking  access to maker/gated" in result.out) == (0, True), result.err
    assert "HF_TOKEN" in cli(*small, "model.path=maker/gated").err


@pytest.mark.skipif(bool(find_spec("vllm")), reason="vLLM is installed")
def test_only_a_dry_run_does_without_vllm(cli, small):
    result = cli(*small, "trainer.use_vllm=true", "dry_run=true")
    assert (result.status, "lacking  vLLM" in result.out, "colocated" in result.out) == (0, True, True), result.err
    assert "pip install vllm" in cli(*small, "trainer.use_vllm=true").err


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            "trainer.temperature=0.7 trainer.top_p=0.9 trainer.epsilon_high=0.28 eval.temperature=0",
            ["at temperature 0.7, top_p 0.9\n", "dapo, with each token's ratio clipped to [0.8, 1.28]", "weight 0.02"],
        ),
        ("algo=rloo trainer.beta=0", ["at temperature 1\n", "leave-one-out", "no penalty, since trainer.beta is 0"]),
        ("algo=ppo", ["plus 0.1 x the critic's", "weight 0.05 (trainer.kl_coef), in the reward"]),
    ],
)
def test_the_plan_has_the_temperature_the_loss_and_the_kl_weight(small, overrides, expected):
    plan = rehearse(complete(*small, *overrides.split()), "none").plan
    assert [text for text in expected if text not in plan] == [], plan


def test_fetch_wants_the_weights_too(exp, small, policy, tmp_path):
    assert f"ready    {policy}" in exp("fetch", *small[1:], "hardware=8xa100").out
    shutil.copytree(policy, tmp_path / "part")
    (tmp_path / "part" / "model.safetensors").rename(tmp_path / "part" / "model-00001-of-00004.safetensors")
    assert "weights of" in exp("fetch", *small, "model.path=part").err


def test_the_users_deepspeed_file_is_kept_but_for_what_the_run_owns(cli, small, tmp_path):
    file = {"zero_optimization": {"stage": 2, "overlap_comm": False}, "train_batch_size": 999, "steps_per_print": 7}
    (tmp_path / "ds.json").write_text(json.dumps({**file, "fp16": {"enabled": True, "loss_scale": 8}}))
    settings = [*small, "hardware/deepspeed=file", "hardware.deepspeed.path=ds.json"]
    assert "come from the run instead: train_batch_size, fp16.enabled" in cli(*settings, "dry_run=true").out
    deepspeed = complete(*settings).hardware.deepspeed
    given = deepspeed_json(deepspeed)
    assert (deepspeed.path, given["train_batch_size"], given["steps_per_print"]) == (None, "auto", 7)
    assert given["fp16"] == {"enabled": "auto", "loss_scale": 8}
    assert file["zero_optimization"].items() <= given["zero_optimization"].items()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{", "can't be read as JSON"),
        ("[]", "needs zero_opt"),
        ('{"zero_optimization": {"stage": 2, "typo": 1}}', "typo"),
        ('{"zero_optimization": {"stage": 2}, "communication_data_type": "fp99"}', "fp99"),
    ],
)
def test_a_wrong_deepspeed_file_is_refused(cli, small, tmp_path, text, expected):
    (tmp_path / "ds.json").write_text(text)
    result = cli(*small, "hardware/deepspeed=file", "hardware.deepspeed.path=ds.json", "dry_run=true")
    assert (result.status, expected in result.err) == (2, True), result.err


def test_modules_what_they_import_and_templates_are_frozen(small, tmp_path, monkeypatch):
    project, frozen = tmp_path / "project", tmp_path / "frozen"
    files = {
        "top.py": "def reward(**_):\n    from pack import late\n    return late.VALUE + late.DATA",
        "pack/__init__.py": "",
        "pack/late.py": "import pathlib\nfrom sibling import VALUE\n"
        "DATA = (pathlib.Path(__file__).parents[1] / 'texts/judge.txt').read_text()",
        "sibling.py": "VALUE = 'as '",
        "texts/judge.txt": "submitted",
        "prompt.jinja": "old",
        "secrets.txt": "",
    }
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    monkeypatch.chdir(project)
    config = complete(*small, "reward.custom.function=top.reward", "reward.custom.kwargs.template=prompt.jinja")
    freeze(config, frozen)
    (project / "prompt.jinja").write_text("new")
    monkeypatch.setenv(FROZEN_VARIABLE, str(frozen))
    template = with_frozen_templates(config).reward["custom"].arguments["kwargs"]["template"]
    assert (project / template).read_text() == "old"
    for module in project.rglob("*.py"):
        module.write_text("raise SystemExit('edited')")
    code = "from exp.runs.modules import use_frozen_modules; use_frozen_modules(); import top; print(top.reward())"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"as submitted\n"
    assert not (frozen / "secrets.txt").exists() and not (frozen / "torch").exists()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("model.lora.targets=[q_proj,lm_head]", "reaches lm_head"),
        ("model.lora.targets='.*(proj|head)'", "reaches lm_head"),
        ("model.lora.targets='q_proj('", "model.lora.targets="),
        ("model.lora.targets=[mlp]", "model.lora.targets="),
        ("model.lora.tokens=[nothing]", "not in the model's vocabulary"),
        ("model.kwargs.hiden_act=gelu", "Did you mean hidden_act"),
        ("model.kwargs.intermediate_size=64", "its config asks for"),
        ("model.kwargs.num_hidden_layers=3", "no weights for model.layers.2"),
        ("trainer.optim=lomo", "trainer.optim=lomo"),
        ("trainer.lr_scheduler_type=cosine_with_min_lr", "trainer.lr_scheduler_kwargs"),
        ("trainer.router_aux_loss_coef=0.1", "is for a mixture of experts"),
    ],
)
def test_what_would_fail_at_the_start_fails_the_dry_run(cli, small, overrides, expected):
    result = cli(*small, *overrides.split(), "dry_run=true")
    assert (result.status, expected in result.err) == (2, True), result.err


@pytest.mark.parametrize("dry", [True, False])
@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "no weights for model.norm.weight"),
        (lambda weights: weights.update({"model.norm.weight": torch.ones(5)}), "as [5], but its config asks for [32]"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(cli, small, tmp_path, damage, expected, dry):
    file = tiny.save(tmp_path / "model", tiny.causal_lm()) / "model.safetensors"
    damage(weights := load(file.read_bytes()))
    save_file(weights, file, {"format": "pt"})
    result = cli(*small, "model.path=model", f"dry_run={dry}")
    assert (result.status, expected in result.err) == (2, True), result.err


def test_a_download_that_was_cut_short_is_refused(cli, small, tmp_path):
    file = tiny.save(tmp_path / "model", tiny.causal_lm()) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    result = cli(*small, "model.path=model", "dry_run=true")
    assert (result.status, "model.path" in result.err) == (2, True), result.err


@pytest.mark.parametrize("other", [{"num_hidden_layers": 3}, {"hidden_size": 64}])
def test_an_adapter_of_another_base_is_refused(cli, small, policy, tmp_path, other):
    base = tiny.save(tmp_path / "base", tiny.causal_lm(**other))
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(policy), LoraConfig(target_modules=["q_proj"]))
    adapted.peft_config["default"].base_model_name_or_path = str(base)
    adapted.save_pretrained(tmp_path / "adapter")
    result = cli(*small, "model.path=adapter", "dry_run=true")
    assert (result.status, "doesn't fit its base" in result.err) == (2, True), result.err


@pytest.mark.parametrize(("role", "status", "expected"), [("pad", 2, "pad_token"), ("turn", 2, "writes <x>")])
def test_a_token_that_the_model_has_no_embedding_for(cli, small, tmp_path, role, status, expected):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<x>"} if role == "pad" else {"extra_special_tokens": ["<x>"]})
    tokenizer.chat_template = tiny.TEMPLATE.replace("<end>", "<x>" if role == "turn" else "<end>")
    tiny.save(tmp_path / "model", tiny.causal_lm(), tokenizer)
    result = cli(*small, "model.path=model", "dry_run=true")
    assert (result.status, expected in result.err + result.out) == (status, True), result.err


def test_it_ends_with_what_it_did_not_check(cli, small):
    last = cli(*small[1:], "hardware=8xa100", "dry_run=true").out.splitlines()[-1]
    assert last.startswith("Not checked: ") and "GPUs" in last and "vLLM" not in last
