"""Which precision and kernels a CPU gets, and that a run keeps them."""

import json

import pytest
import torch
import yaml
from torch.profiler import profile

import tiny
from exp.api.final_model import FinalModel, load_final_model
from exp.config.schema import HardwareConfig, ModelConfig
from exp.launch import hardware
from exp.launch.hardware import Cpu, Machine, this_cpu
from exp.models.onednn import onednn_products
from exp.models.precision import choose_precision
from exp.models.source import find_source
from exp.rewards.judge.local import LocalJudge
from exp.rewards.model import RewardModel
from exp.runs.folder import RunFolder
from harness import assert_same_run, complete

CPU = torch.device("cpu")
RECENT, OLD = Cpu(bf16=True, onednn=True), Cpu()


@pytest.fixture(scope="module")
def policy16(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("policy16"), tiny.causal_lm().bfloat16())


@pytest.fixture
def move_to(monkeypatch):
    return lambda cpu: monkeypatch.setattr(hardware, "this_cpu", lambda: cpu)


def saved(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.mark.parametrize(
    ("flag", "limit", "expected"),
    [("avx512_bf16", "", True), ("amx_bf16", "avx512_core_amx", True), ("avx512_bf16", "AVX2", False), ("", "", False)],
)
def test_bfloat16_counts_only_in_the_cpus_own_instructions(monkeypatch, flag, limit, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, flag: True})
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert this_cpu() == Cpu(bf16=expected, onednn=True)


@pytest.mark.parametrize(
    ("bf16", "released_in", "merges", "settings", "expected"),
    [
        (True, torch.bfloat16, False, {}, "bfloat16"),
        (True, torch.bfloat16, False, {"lora": None}, "bfloat16 on float32 weights"),
        (False, torch.bfloat16, False, {}, "float32"),
        (True, torch.float32, False, {}, "float32"),
        (True, torch.float16, False, {}, "float32"),
        (True, torch.bfloat16, True, {}, "float32"),
        (True, torch.bfloat16, False, {"quantization": "4bit"}, "float32"),
    ],
)
def test_auto_takes_bfloat16_where_it_rounds_no_weight(bf16, released_in, merges, settings, expected):
    model = ModelConfig.model_validate({"path": "any", "lora": {}, **settings})
    assert choose_precision(model, HardwareConfig(device="cpu", bf16=bf16), released_in, merges).describe() == expected


def test_a_login_nodes_bfloat16_is_not_the_clusters(small):
    def settled(*more):
        return complete(*small, *more, machine=Machine(0, False, cpu=RECENT))

    assert (settled().hardware.bf16, settled().export.merge_dtype) == (True, "float32")
    assert not settled("hardware.bf16=false").hardware.bf16
    assert not settled("launcher=slurm").hardware.bf16
    assert settled("launcher=slurm", "hardware.bf16=true").hardware.bf16


@pytest.mark.parametrize("algo", ["grpo", "sft"])
def test_a_run_in_bfloat16_resumes_exactly_on_another_cpu(run, cli, policy16, move_to, tmp_path, algo):
    rows = [{"prompt": prompt, "completion": "it was good"} for prompt in tiny.PROMPTS]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = [f"model.path={policy16}", "trainer.save_steps=1", "trainer.lr_scheduler_type=constant"]

    def train(name, steps):
        if algo == "grpo":
            return run(*settings, f"trainer.max_steps={steps}", name=name)
        data = ["algo=sft", "hardware=cpu", "dataset=file", "dataset.path=rows.jsonl", "dataset.eval_size=4"]
        result = cli(*data, *settings, f"trainer.max_steps={steps}", f"run_dir={name}")
        assert result.status == 0, result.err
        assert "in bfloat16" in " ".join(result.out.split())
        return tmp_path / name

    move_to(RECENT)
    whole = train("whole", 2)
    train("resumed", 1)
    move_to(OLD)
    resumed = train("resumed", 2)
    assert saved(resumed)["hardware"]["bf16"] and saved(resumed)["hardware"]["onednn"]
    assert json.loads((resumed / "final_model" / "config.json").read_text())["dtype"] == "bfloat16"
    assert_same_run(resumed, whole, extended_at=[1])


def test_a_run_from_before_these_choices_stays_as_it_began(run, policy16, move_to, small):
    move_to(OLD)
    folder = run(f"model.path={policy16}", "trainer.max_steps=1")
    values = saved(folder)
    del values["hardware"]["onednn"]
    (folder / "config.yaml").write_text(yaml.safe_dump(values))
    again = complete(*small, f"model.path={policy16}", f"run_dir={folder}", machine=Machine(0, False, cpu=RECENT))
    assert (again.hardware.bf16, again.hardware.onednn, again.export.merge_dtype) == (False, False, "auto")


def test_a_reward_model_in_bfloat16_gives_unrounded_scores(tmp_path):
    path = str(tiny.save(tmp_path, tiny.classifier().bfloat16()))
    quick, exact = (RewardModel(path, device=CPU, has_bf16=has_bf16) for has_bf16 in (True, False))
    scores, expected = (torch.tensor(reward(tiny.PROMPTS[:8], tiny.PROMPTS[8:16])) for reward in (quick, exact))
    assert (quick.model.dtype, exact.model.dtype) == (torch.bfloat16, torch.float32)
    assert (scores != scores.bfloat16()).all()
    torch.testing.assert_close(scores, expected, atol=0.05 * float(expected.abs().max()), rtol=0)


def test_a_judge_in_bfloat16_weighs_unrounded_logits(policy16):
    source = find_source("reward.judge", str(policy16), None, False)
    judge = LocalJudge(source, CPU, "auto", 1, 0, {}, ["bad", "good"], has_bf16=True)
    states = []
    judge.model.lm_head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    ((_, answer),) = judge.answers(["the day was"])
    ids = judge.tokenizer.encode("so bad good", add_special_tokens=False)[-2:]
    bad, good = judge.model.lm_head.weight[ids].double()
    gap = torch.tensor(answer.probabilities, dtype=torch.float64).log().diff().item()
    assert judge.model.dtype == torch.bfloat16
    assert gap == pytest.approx((states[-1].double().flatten() @ (good - bad)).item(), abs=1e-6)


def test_large_float32_products_go_to_onednn_and_only_meanwhile():
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(256, 192), torch.randn(2, 160, 256, requires_grad=True)

    def compute():
        with profile() as seen:
            output = layer(rows)
            gradients = torch.autograd.grad(output.square().mean(), [rows, layer.weight, layer.bias])
            total = torch.ones(320, 192).addmm_(rows.detach().flatten(0, 1), layer.weight.detach().T)
            scaled = torch.addmm(total, rows.flatten(0, 1), layer.weight.T, beta=0.5, alpha=2)
        calls = sum(event.name == "mkldnn::_linear_pointwise" for event in seen.events())
        return calls, (output, *gradients, total, scaled)

    with onednn_products(True):
        calls, results = compute()
    calls_after, expected = compute()
    assert (calls, calls_after) == (4, 0)
    torch.testing.assert_close(results, expected)


def test_what_was_trained_in_bfloat16_generates_in_it_and_merges_unrounded(run, policy16, move_to):
    move_to(RECENT)
    settings = f"model.path={policy16}", "trainer.max_steps=1"
    adapter, merged = run(*settings), run(*settings, "export.merge=true", name="merged")
    assert FinalModel(RunFolder(adapter), 4, 0, str).load(8).dtype == torch.bfloat16
    assert FinalModel(RunFolder(merged), 4, 0, str).load(8).dtype == torch.float32
    exact = load_final_model(RunFolder(adapter)).state_dict()
    torch.testing.assert_close(load_final_model(RunFolder(merged)).state_dict(), exact, rtol=0, atol=0)
