"""`dry_run=true`, `exp fetch`, DeepSpeed's files, and what is frozen at submission."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from datasets import Dataset
from transformers import PreTrainedModel

import tiny
from exp.config.deepspeed import deepspeed_json
from exp.launch.hardware import declared_machine
from exp.launch.rehearsal import rehearse
from exp.runs.frozen import FROZEN_VARIABLE, freeze, with_frozen_templates
from harness import complete, compose

QWEN_7B = {
    **{"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064},
    **{"num_attention_heads": 28, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 32768},
}
PARAMETERS_7B = 7_615_616_512  # as its makers count them


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Qwen2.5-7B's config, and an empty file for weights."""
    folder = tmp_path_factory.mktemp("large")
    tiny.config("qwen2", **QWEN_7B, dtype="bfloat16", tie_word_embeddings=False).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "model-00001-of-00004.safetensors").touch()
    return folder


def needs_of(*overrides):
    return rehearse(complete(*overrides, machine=declared_machine(compose(*overrides).hardware)), "functions")[0]


def test_the_recipe_is_shown_as_each_model_will_read_it_and_no_run_is_made(cli, large, policy, tmp_path):
    Dataset.from_dict({"prompt": [f"{a} {b}" for a in tiny.WORDS for b in tiny.WORDS]}).save_to_disk("data")
    judge = tiny.save(tmp_path / "judge", tiny.classifier())
    paths = [f"model.path={large}", f"model.tokenizer={policy}", f"reward.rm.path={judge}", "dataset.path=data"]
    result = cli("experiment=rm_grpo", *paths, "dry_run=true", "trainer.save_strategy=no", "model.lora.r=8")
    assert result.status == 0, result.err
    for expected in ("8 x a100", "64 prompts x 8 samples", "policy reads '<s> user", "rm reads '<s> user", "rm gives"):
        assert expected in result.out
    assert '"stage": 3' in result.out
    assert {path.name for path in tmp_path.iterdir()} == {"data", "judge"}


def test_the_estimate_follows_zeros_arithmetic(small, large):
    settings = [*small[1:], f"model.path={large}", "model.lora=null", "hardware=8xa100"]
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
    monkeypatch.delattr(PreTrainedModel, "from_pretrained")
    needs = needs_of(*small, "algo=ppo", "algo.critic=rm", "reward=[rm,custom]", f"reward.rm.path={judge}")
    assert needs.resident["reward models"] == 4 * sum(map(torch.numel, tiny.classifier().parameters()))
    assert needs.resident["critic"] > 0


def test_a_dry_sweep_checks_every_job_and_makes_no_folder(cli, small, tmp_path):
    result = cli("-m", *small, "dry_run=true", "trainer.num_generations=3,4")
    assert (result.status, result.out.count("dry run passed"), list(tmp_path.iterdir())) == (2, 1, [])


def test_a_folder_without_weights_is_refused(cli, small, policy, tmp_path):
    shutil.copytree(policy, tmp_path / "empty", ignore=shutil.ignore_patterns("*.safetensors"))
    assert "has no weights" in cli(*small, "model.path=empty", "dry_run=true").err


def test_fetch_wants_the_weights_too(exp, small, policy, large):
    assert f"ready    {policy}" in exp("fetch", *small[1:], "hardware=8xa100").out
    assert "weights of" in exp("fetch", *small, f"model.path={large}").err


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
    code = "from exp.runs.frozen import use_frozen_modules; use_frozen_modules(); import top; print(top.reward())"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"as submitted\n"
    assert not (frozen / "secrets.txt").exists() and not (frozen / "torch").exists()
