"""What is chosen or refused for a GPU, from what torch would say of one."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import transformers

import tiny
from exp.config.schema import HardwareConfig, ModelConfig
from exp.config.trainer import timeout_of
from exp.errors import UserError
from exp.launch.hardware import Machine, resolve_hardware, this_machine
from exp.launch.slurm import ranks
from exp.models.classifier import RewardModelLoader
from exp.models.policy import PolicyLoader
from exp.rewards.model import BatchedClassifier
from harness import complete, logged_steps

CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"
V100, T4, A100, RTX_4090, H100, B200 = (7, 0), (7, 5), (8, 0), (8, 9), (9, 0), (10, 0)
RECENT_GPU = HardwareConfig(device="cuda", bf16=True)


@pytest.fixture
def machine(monkeypatch):
    def with_gpus(built_for, *capabilities):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 2**30))
        monkeypatch.setattr(torch.cuda, "get_arch_list", built_for.split)
        return this_machine()

    return with_gpus


@pytest.mark.parametrize(
    ("built_for", "gpu", "runs"),
    [
        (CUDA_13, V100, False),
        (CUDA_13, T4, True),
        (CUDA_13, RTX_4090, True),  # on sm_86
        (CUDA_13, (13, 0), True),  # on the PTX
        ("sm_50 sm_70 sm_80 sm_90", V100, True),
        ("sm_50 sm_70 sm_80 sm_90", B200, False),
        ("sm_90 compute_90", B200, True),
        ("sm_90a compute_90a", H100, True),
        ("sm_90a compute_90a", B200, False),
        ("sm_100f", (10, 3), True),
        ("gfx90a gfx942", (9, 4), True),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_is_refused(machine, built_for, gpu, runs):
    here = machine(built_for, gpu)
    if runs:
        assert resolve_hardware(HardwareConfig(), here).device == "cuda"
        assert ranks._what_is_lacking(HardwareConfig(device="cuda")) is None
        return
    with pytest.raises(UserError, match=rf"no kernels for GPU 0, of compute capability {gpu[0]}\.{gpu[1]}.*Install"):
        resolve_hardware(HardwareConfig(), here)
    assert "no kernels" in ranks._what_is_lacking(HardwareConfig(device="cuda"))
    assert resolve_hardware(HardwareConfig(device="cpu"), here).device == "cpu"


def test_every_gpu_in_use_counts_and_no_other(machine):
    here = machine(CUDA_13, A100, T4, V100)
    assert resolve_hardware(HardwareConfig(processes=1), here).bf16
    assert not resolve_hardware(HardwareConfig(processes=2), here).bf16
    with pytest.raises(UserError, match="GPU 2"):
        resolve_hardware(HardwareConfig(), here)
    assert resolve_hardware(HardwareConfig(), Machine(2, bf16=True)).bf16  # one that is only declared


def kernel_asked_for(monkeypatch, loader):
    """With FlashAttention installed."""
    monkeypatch.setattr("exp.models.precision.is_flash_attn_2_available", lambda: True)
    monkeypatch.setattr(type(loader), "_load", lambda _, options, merge: options.get("attn_implementation"))
    return loader.load_start()


@pytest.mark.parametrize(
    ("shape", "settings", "expected"),
    [({}, {}, "flash_attention_2"), ({"head_dim": 512}, {}, None), ({}, {"model_class": "tiny.MarkedLlama"}, None)],
)
def test_flash_attention_is_the_default_only_where_it_is_known_to_work(
    tmp_path, monkeypatch, shape, settings, expected
):
    config = ModelConfig(path=str(tiny.save(tmp_path, tiny.causal_lm(**shape))), **settings)
    assert kernel_asked_for(monkeypatch, PolicyLoader(config, RECENT_GPU, torch.device("cpu"))) == expected


def test_a_reward_model_that_starts_from_deberta_gets_no_flash_attention(tmp_path, monkeypatch):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.DebertaV2ForSequenceClassification(transformers.DebertaV2Config(vocab_size=25, **shape))
    config = ModelConfig(path=str(tiny.save(tmp_path, model)))
    assert kernel_asked_for(monkeypatch, RewardModelLoader(config, RECENT_GPU, torch.device("cpu"), False)) is None


@pytest.mark.parametrize(("head", "dtype", "problem"), [(512, "auto", "reach 512"), (8, "float32", "needs 16 bits")])
def test_flash_attention_that_would_fail_in_the_first_pass_is_refused_by_a_dry_run(tmp_path, head, dtype, problem):
    path = tiny.save(tmp_path, tiny.causal_lm(head_dim=head))
    config = ModelConfig(path=str(path), attention="flash_attention_2", dtype=dtype)
    with pytest.raises(UserError, match=rf"{problem}.*model\.attention=auto"):
        PolicyLoader(config, RECENT_GPU, torch.device("meta")).load_start()


@pytest.mark.parametrize(("precision", "error", "passes"), [("ieee", 1e-3, 4), ("tf32", 1e-3, 1), ("tf32", 0.5, 4)])
def test_the_rounding_of_tf32_is_not_taken_for_a_model_that_sees_padding(caplog, precision, error, passes):
    """A CPU has no TF32, so the model's scores are moved by as much as its kernels for two shapes may differ."""
    model, widths = tiny.classifier(pad_token_id=0), []

    def moved(_, arguments, inputs, output):
        widths.append(inputs["input_ids"].shape[1])
        output.logits += error * (widths[-1] % 2)

    model.register_forward_hook(moved, with_kwargs=True)
    with torch.backends.flags(fp32_precision=precision):  # as trainer.tf32 sets it
        classifier = BatchedClassifier(model, 16, False, {"input_ids": [1, 8, 9]})
    widths.clear()
    classifier.logits([{"input_ids": [1] + [8] * length} for length in range(4)])
    assert len(widths) == passes
    assert ("only texts of equal length share a batch" in caplog.text) == (passes > 1)


def test_a_reward_model_does_without_cudnns_attention():
    model, is_on = tiny.classifier(pad_token_id=0), []
    model.register_forward_pre_hook(lambda *_: is_on.append(torch.backends.cuda.cudnn_sdp_enabled()))
    BatchedClassifier(model, 16, False, {"input_ids": [1, 8, 9]}).logits([{"input_ids": [1, 8]}])
    assert set(is_on) == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_the_timeout_may_change_on_a_resume_and_serves_runs_that_train_nothing(run):
    run("trainer.max_steps=1")
    assert len(logged_steps(run("trainer.max_steps=2", "trainer.ddp_timeout=7200"))) == 2
    for algo in ("eval", "pairs"):
        assert timeout_of(complete(f"algo={algo}", "trainer.ddp_timeout=7200").trainer) == timedelta(hours=2)
    assert timeout_of({}).total_seconds() == transformers.TrainingArguments.ddp_timeout
    with pytest.raises(UserError, match=r"trainer\.ddp_timeout"):
        complete("trainer.ddp_timeout=0")
