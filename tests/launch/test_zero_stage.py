"""`hardware/deepspeed=auto`. The expected stages come from bytes a parameter, against 70% of the device."""

from dataclasses import replace

import pytest
import yaml

import tiny
from exp.config.deepspeed import deepspeed_json
from exp.launch.fitting import fitted_config
from exp.launch.hardware import declared_machine
from exp.runs.folder import RunFolder
from harness import compose
from test_dry_run import large  # noqa: F401


def fitted(*overrides, **machine):
    given = compose(*overrides)
    return fitted_config(given, replace(declared_machine(given.hardware), **machine))


@pytest.fixture
def on_a_node(small, large):  # noqa: F811
    return [*small[1:], f"model.path={large}", "hardware=8xa100", "scale=quick", "trainer.beta=0"]


@pytest.mark.parametrize(
    ("overrides", "stage"),
    [
        ("", 0),  # 15 GB of weights, and an adapter
        ("model.lora=null", 2),  # 122 GB unsharded, and 32 GB with only the weights whole
        ("model.lora=null hardware.gpu_memory_gb=40 trainer.ds3_gather_for_generation=false", 3),
        ("model.lora=null hardware/deepspeed=zero1", 1),
        ("hardware.deepspeed.zero_optimization.offload_param.device=cpu", 3),
        ("algo=eval", 0),
    ],
)
def test_the_presets_shard_as_much_as_a_7b_model_needs(on_a_node, overrides, stage):
    settings = [each for each in on_a_node if "eval" not in overrides or not each.startswith("trainer")]
    deepspeed = fitted(*settings, *overrides.split()).hardware.deepspeed
    assert deepspeed.stage == stage
    assert stage == 0 or ("stage3_prefetch_bucket_size" in deepspeed_json(deepspeed)["zero_optimization"]) == (
        stage == 3
    )


def test_a_smaller_card_than_the_preset_names_counts(on_a_node):
    full = ["model.lora=null", "trainer.ds3_gather_for_generation=false"]
    assert fitted(*on_a_node, *full, gpu_bytes=40 * 2**30).hardware.deepspeed.stage == 3


@pytest.mark.parametrize(("lora", "stage"), [("model.lora.r=8", 0), ("model.lora=null", 3)])
def test_an_algorithm_without_an_estimate_goes_by_the_models_size(large, tmp_path, lora, stage):  # noqa: F811
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(f'{{"prompt": "{a} {b}", "completion": "{a}"}}\n' for a in tiny.WORDS for b in tiny.WORDS))
    settings = ["algo=sft", f"model.path={large}", "dataset=file", f"dataset.path={data}", "hardware=8xa100", lora]
    assert fitted(*settings).hardware.deepspeed.stage == stage


def test_the_plan_says_which_stage_and_why(cli, small):
    said = " ".join(cli(*small[1:], "hardware=8xa100", "dry_run=true").out.split())
    assert "8 x a100, data parallel" in said
    assert "fits 70% of a device's memory: hardware.deepspeed.stage=0" in said


@pytest.mark.parametrize("was_chosen", [True, False])
def test_a_stored_run_keeps_its_stage(cli, small, tmp_path, was_chosen):
    """Either today's rule chose it, or the preset of an earlier release named it."""
    assert cli(*small, "trainer.max_steps=1", "hardware/deepspeed=auto", "run_dir=run").status == 0
    folder = RunFolder(tmp_path / "run")
    saved = yaml.safe_load(folder.config_file.read_text())
    assert saved["hardware"]["deepspeed"]["stage"] == 0
    saved["hardware"]["deepspeed"]["stage"] = 3
    folder.config_file.write_text(yaml.safe_dump(saved))
    if was_chosen:
        record, key = folder.read_record(), "hardware.deepspeed.stage"
        folder.update_record(record.status, origins={key: "why"}, derived=[*record.derived, key])
    command = [*small, "trainer.max_steps=1", "hardware/deepspeed=auto"]
    for arguments in (command, [f"--config-path={folder.path}", "--trust"]):
        result = cli(*arguments, "run_dir=run", "dry_run=true")
        assert result.status == 0 and "ZeRO-3" in result.out, result.err
