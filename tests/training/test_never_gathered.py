"""On two ranks under ZeRO-3: what is gathered, and that ranks with unequal work stay in step. Run by torchrun too."""

import json
import os
import sys
from pathlib import Path

import pytest

import fake_vllm
import ranked_runs
import tiny
from exp.training.experience.source import BatchSource
from exp.training.online_stage import OnlineStage
from exp.training.step import OnPolicyTrainer
from exp.worker.process import exit_without_teardown
from harness import TORCHRUN, execute, logged_steps, read

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gathered")]  # so that one worker makes the one launch

LAYERS = 6
SHARED = [
    *("trainer.max_steps=2", "trainer.learning_rate=0.01", "trainer.max_completion_length=3", "eval.samples=1"),
    *("dataset.size=9", "dataset.eval_size=3", "trainer.save_strategy=no", "hardware/deepspeed=zero3"),
    # DeepSpeed fetches millions of weights ahead, and keeps a billion that it will soon need again: here, all of them.
    "hardware.deepspeed.zero_optimization.stage3_prefetch_bucket_size=0",
    "hardware.deepspeed.zero_optimization.stage3_max_reuse_distance=0",
]
MEASURED = "reward=custom reward.custom.function=user_rewards.varied reward.custom.normalize=measured"
TURNS = "env=custom env._target_=user_environments.LongerOnRank1 reward=env env.max_turns=3"
SHARDED, VLLM = "trainer.ds3_gather_for_generation=false", "trainer.use_vllm=true"
SERVER = f"{VLLM} trainer.vllm_mode=server"
EXPERTS = "model.path=mixture model.lora.tokens=['<end>']"
SCENARIOS = {
    "default": f"{MEASURED} trainer.beta=0 algo.token_budget=1",  # several packs
    "sharded": f"{MEASURED} {SHARDED} algo.max_rows=1",  # so that the ranks have different numbers of batches
    "sharded-turns": f"{TURNS} {SHARDED} model.lora=null",
    "sharded-experts": f"{MEASURED} {SHARDED} {EXPERTS}",
    "colocated-experts": f"{MEASURED} {VLLM} {EXPERTS}",
    "server": f"{MEASURED} {SERVER}",
    "server-turns": f"{TURNS} {SERVER} algo=ppo model.lora=null trainer.num_ppo_epochs=1",
    "parallel-turns": f"{TURNS} {VLLM} trainer.vllm_tensor_parallel_size=2",
}
PHASES = {
    "self-check": (OnPolicyTrainer, "choose_paths"),
    "normalization": (OnlineStage, "begin"),
    "evaluation": (OnlineStage, "evaluate"),
    "sampling": (BatchSource, "_collect"),
}


@pytest.fixture(scope="module")
def on_two_ranks(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gathered")
    policy = tiny.save(folder / "policy", tiny.causal_lm(num_hidden_layers=LAYERS))
    tiny.save(folder / "mixture", tiny.causal_lm("gpt_oss", num_hidden_layers=LAYERS, num_local_experts=4))
    shared = [*(override for override in small if not override.startswith("reward")), f"model.path={policy}", *SHARED]
    scenarios = {name: shared + overrides.split() for name, overrides in SCENARIOS.items()}
    result = execute(json.dumps(scenarios), launcher=TORCHRUN, module="test_never_gathered", cwd=folder)
    assert result.returncode == 0, result.stdout[-1000:] + result.stderr[-6000:]
    return folder


def shares(run):
    """Of the whole model, in each phase on each rank."""
    peaks = [read(run.parent / f"gathered-{rank}.json")[run.name] for rank in range(2)]
    assert all(peak.keys() == PHASES.keys() for peak in peaks)
    return [share for peak in peaks for share in peak.values()]


def test_by_default_every_phase_gathers_the_whole_model(on_two_ranks):
    assert set(shares(on_two_ranks / "default")) == {1}


@pytest.mark.parametrize("name", list(SCENARIOS)[1:])
def test_otherwise_none_gathers_more_than_a_layer_and_the_embeddings(on_two_ranks, name):
    model = tiny.causal_lm("gpt_oss", num_local_experts=4) if "experts" in name else tiny.causal_lm()
    layer = sum(weight.numel() for weight in model.model.layers[0].parameters())
    rest = sum(weight.numel() for key, weight in model.named_parameters() if ".layers." not in key)
    assert 0 < max(shares(on_two_ranks / name)) < (1.5 * layer + rest) / (LAYERS * layer + rest)


def test_a_layer_is_gathered_at_once_by_a_trace_that_outlasts_sampling(on_two_ranks):
    first, second = read(on_two_ranks / "traces-0.json")["default"]
    assert (first["is_complete"], second["is_complete"]) == (False, True)
    assert second["hooked"].count("LlamaDecoderLayer") == LAYERS and "LlamaMLP" not in second["hooked"]


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_replies_are_the_policys(on_two_ranks, name):
    for row in logged_steps(on_two_ranks / name):
        assert row["sampling/sampling_logp_difference/max"] < 1e-4 < row["reward_std"]
    before, after = (read(on_two_ranks / name / f"evals/{moment}.jsonl") for moment in ("before", "after"))
    assert len(before) == len(after) == 3
    if "turns" in name:
        assert {row["metrics"]["env/turns"] for row in read(on_two_ranks / name / "samples.jsonl")} == {1, 3}


def main(scenarios):
    from gathered import most_gathered, whole_bytes

    peaks, traces, patch = {}, {}, pytest.MonkeyPatch()

    def measured(phase, method):
        def call(owner, *arguments, **options):
            trainer = getattr(owner, "trainer", owner)  # or its source, which has the same engine and task
            with most_gathered(model := trainer.engine._model) as peak:
                result = method(owner, *arguments, **options)
            of_run = peaks.setdefault(trainer.task.job.folder.path.name, {})
            of_run[phase] = max(of_run.get(phase, 0), peak.bytes / whole_bytes(model))
            if phase == "sampling":
                zero = trainer.engine._wrapped.optimizer.parameter_offload
                hooked = [type(module).__name__ for module in model.modules() if module._forward_pre_hooks]
                trace = {"is_complete": zero.param_coordinator.is_complete_trace(), "hooked": hooked}
                traces.setdefault(trainer.task.job.folder.path.name, []).append(trace)
            return result

        return call

    for phase, (owner, name) in PHASES.items():
        patch.setattr(owner, name, measured(phase, getattr(owner, name)))
    fake_vllm.install(patch)
    with fake_vllm.server("policy") as served:  # each rank starts one, and only rank 0's is used
        ranked_runs.main({name: given + (served if "server" in name else []) for name, given in scenarios.items()})
    Path(f"gathered-{os.environ['RANK']}.json").write_text(json.dumps(peaks))
    Path(f"traces-{os.environ['RANK']}.json").write_text(json.dumps(traces))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
    exit_without_teardown(0)
