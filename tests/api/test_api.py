"""`exp.train` and `exp.load`, from a script and under a notebook's conditions."""

import asyncio
import contextlib
import io
import json
import os
import pickle
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState, GradientState
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import cluster
import exp as api
from exp.environments.tools import Tools
from harness import ROOT, assert_same_run, assert_same_weights, logged_steps, read
from released import cases
from released.recording import unpack
from user_rewards import varied

PAGE = ROOT / "docs" / "extending.md"


@pytest.fixture(autouse=True)
def in_empty_folder(command_line):
    pass


@pytest.fixture
def unrewarded(small):
    return [line for line in small if not line.startswith("reward")]


def python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_importing_is_light():
    heavy = "{'torch', 'hydra', 'pandas', 'pydantic'}"
    assert python(f"import sys, exp; exp.UserError; print({heavy} & sys.modules.keys())") == "set()\n"


def test_the_page_lists_what_is_exported():
    assert set(re.findall(r"`exp\.(\w+)[`(]", PAGE.read_text())) - {"objectives", "environments"} == set(api.__all__)
    assert all(callable(getattr(api, name)) and name in dir(api) for name in api.__all__)


def test_a_dict_of_functions_takes_weights_and_joins_a_chosen_reward(unrewarded):
    rewards = {"short": varied, "calm": lambda completions: [float("!" not in text) for text in completions]}
    run = api.train(*unrewarded, "experiment=smoke", "reward=repetition", "reward.calm.weight=0.5", reward=rewards)
    assert (run.status, run.config.trainer.max_steps) == ("finished", 3)
    weights = {name: reward.weight for name, reward in run.config.reward.items()}
    assert weights == {"repetition": 1, "short": 1, "calm": 0.5}


def test_runs_in_one_process_equal_the_command_lines(small, run):
    variants = [["seed=1"], ["algo=ppo", "~trainer.num_generations"], ["algo=rloo", "hardware.threads=2", "seed=2"]]
    with torch.no_grad():  # as a notebook may have it
        made = [api.train(*small, *variant) for variant in variants]
    threads = torch.get_num_threads()
    for number, variant in enumerate(variants):
        assert_same_run(made[number].path, run(*variant, name=f"command{number}"))
    torch.set_num_threads(threads)


def process_state():
    return {
        "folder": Path.cwd(),
        "environment": dict(os.environ),
        "path": list(sys.path),
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "streams": [sys.stdout, sys.stderr, os.fstat(1).st_ino, os.fstat(2).st_ino],
        "random": [random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()],
        "torch": [torch.get_num_threads(), torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()],
        "accelerate": [dict(kind._shared_state) for kind in (PartialState, AcceleratorState, GradientState)],
        "hydra": [GlobalHydra.instance().hydra, dict(ConfigStore.instance().repo), hydra.version.getbase()],
    }


@pytest.mark.parametrize("has_own", [False, True])
def test_the_process_is_left_as_it_was(small, tmp_path, has_own):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    hydra.core.plugins.Plugins.instance()
    with contextlib.ExitStack() as stack:
        if has_own:
            stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
            Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=7)
            stack.enter_context(hydra.initialize_config_dir(str(tmp_path), version_base="1.2"))
        before = process_state()
        run = api.train(*small, "hardware.threads=3")
        run.generate(["I like"])
        with pytest.raises(api.RunFailed):
            api.train(*small, reward=lambda completions: 1 / 0)
        assert process_state() == before


@pytest.mark.parametrize("in_thread", [False, True])
def test_under_a_running_loop_with_no_descriptor(unrewarded, run, in_thread):
    async def custom(completion_ids):
        await asyncio.sleep(0)
        return varied(completion_ids)

    async def cell():
        return api.train(*unrewarded, reward=custom)

    with contextlib.redirect_stdout(io.StringIO()) as shown, ThreadPoolExecutor(1) as pool:
        made = pool.submit(asyncio.run, cell()).result() if in_thread else asyncio.run(cell())
    assert "step 3/3" in shown.getvalue()
    assert_same_run(made.path, run())


async def double(number: int) -> int:
    """Double a number.

    Args:
        number: Any.
    """
    return 2 * number


def test_an_async_tool_works_under_a_running_loop():
    async def cell():
        return Tools([f"{__name__}.double"]).step('{"name": "double", "arguments": {"number": 21}}')

    assert asyncio.run(cell()).observation[0]["content"] == "42"


def test_tables_and_model(small, exp):
    run = api.train(*small, "eval.every=2", "trainer.learning_rate=0.05")
    assert (run.status, run.config.trainer.max_steps, run.config["seed"]) == ("finished", 3, 0)
    assert run.metrics["step"].tolist() == [0, 1, 2, 3]
    means = run.samples.groupby("step")["rewards/custom"].mean()
    assert means.tolist() == pytest.approx(run.metrics["reward"].tolist()[1:])
    evals = run.evals.groupby(["evaluation", "step"], sort=False)["reward"].mean()
    assert evals.index.tolist() == [("before", 0), ("step-2", 2), ("after", 3)]
    assert evals["after", 3] == pytest.approx(read(run.path / "eval.json")["after"]["reward"]["mean"])

    prompts = ["I like cats", "the day was very"]
    replies = run.generate(prompts)
    assert [f"{reply}\n" for reply in replies] == [exp("generate", run.path, prompt).out for prompt in prompts]
    assert run.generate(prompts[0]) == replies[:1]
    assert run.generate([[{"role": "user", "content": prompts[0]}]]) == replies[:1]
    assert run.generate([]) == []
    with pytest.raises(api.UserError, match="Prompt 1 is"):
        run.generate([{"role": "user", "content": "one conversation, not a list of them"}])
    with pytest.raises(api.UserError, match=" max_new_tokens 1 or more"):
        run.generate(prompts, max_new_tokens=0)


def test_load_model_has_the_trained_weights(small, policy):
    run = api.train(*small, "trainer.learning_rate=0.05")
    ids = AutoTokenizer.from_pretrained(run.path / "final_model")("I like cats", return_tensors="pt").input_ids
    base = AutoModelForCausalLM.from_pretrained(policy)
    untrained = base(ids).logits
    trained = PeftModel.from_pretrained(base, run.path / "final_model")(ids).logits
    torch.testing.assert_close(run.load_model().cpu()(ids).logits, trained, atol=1e-4, rtol=0)
    assert not torch.allclose(trained, untrained, atol=1e-3)


def test_a_reward_model_loads_as_a_classifier(policy):
    rows = [{"prompt": f"I like {'very ' * n}", "chosen": "cats", "rejected": "day"} for n in range(8)]
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = ["dataset=file", "dataset.path=pairs.jsonl", "dataset.eval_size=2"]
    run = api.train("algo=reward_model", "hardware=cpu", f"model.path={policy}", *data, "trainer.max_steps=1")
    assert run.load_model().cpu()(torch.tensor([[5, 6]])).logits.shape == (1, 1)


def test_a_run_with_a_function_stops_resumes_and_opens(unrewarded, run, exp):
    stops = [1]

    def custom(completion_ids, trainer_state):
        if trainer_state.global_step in stops:
            stops.clear()
            signal.raise_signal(signal.SIGINT)
        return varied(completion_ids)

    call = partial(api.train, *unrewarded, "run_dir=mine", reward=custom)
    with contextlib.redirect_stdout(io.StringIO()), pytest.raises(api.RunInterrupted, match="from step 2") as stop:
        call()
    stopped = api.load(stop.value.path)
    assert (stopped.status, len(stopped.metrics), set(stopped.evals["evaluation"])) == ("interrupted", 3, {"before"})
    with pytest.raises(api.UserError, match="no final_model"):
        stopped.load_model()
    refused = exp("resume", "mine")
    assert refused.status == 2 and "repeat that call" in refused.err
    assert read(stopped.path / "run.json")["command"].endswith("'run_dir=mine', reward={'custom': ...})")

    assert_same_run(call().path, run())
    assert call() == stopped and stopped.status == "finished"
    assert "finished" in exp("ls", "mine").out
    assert exp("report", "mine").status == exp("generate", "mine", "I like").status == 0


def test_functions_are_named_and_join_chosen_rewards(unrewarded):
    functions = [lambda prompts: [1] * len(prompts), lambda prompts: [2] * len(prompts), partial(varied)]
    run = api.train(
        *unrewarded, "reward=length", "reward.length.weight=0", "reward.function_2.weight=3", reward=functions
    )
    assert list(run.config.reward) == ["length", "function", "function_2", "varied"]
    assert run.evals["reward"].tolist() == pytest.approx((1 + 3 * 2 + run.evals["rewards/varied"]).tolist())


def test_a_failure_names_its_cause_and_folder(unrewarded, capfd):
    with pytest.raises(api.RunFailed, match=r"reward\.function raised ZeroDivisionError") as failure:
        api.train(*unrewarded, reward=lambda completions: 1 / 0)
    run = api.load(pickle.loads(pickle.dumps(failure.value)).path)
    assert run.status == "failed" and run.metrics.empty and run.samples.empty and run.evals.empty
    assert "ZeroDivisionError" not in capfd.readouterr().err
    with pytest.raises(api.UserError, match="returned 1 values"):
        api.train(*unrewarded, reward=lambda completions: [1])
    with pytest.raises(api.UserError, match="already running"):
        api.train(*unrewarded, reward=lambda completions: api.train(*unrewarded))


@pytest.mark.parametrize(
    ("overrides", "reward", "message"),
    [
        (["algo=grp"], None, "Did you mean algo=grpo"),
        (["trainer.bta=1"], varied, "trainer.beta"),
        (["reward=custom"], None, "reward.custom.function needs a value"),
        (["seed=${nothing}"], None, "nothing"),
        (["~nothing.here"], None, "nothing"),
        (["-m", "seed=1,2"], None, "call it in a loop"),
        (["--help"], None, "For --help, use python -m exp.run"),
        (["--config-dir"], None, "expected one argument"),
        ([["seed=1"]], None, "as a string"),
        ([], "length", "give a function"),
        ([], [], "give a function"),
        ([], {"a.b": varied}, "letters, digits"),
        (["reward=length"], {"length": varied}, "Two rewards are named length"),
        (["reward.vared.weight=2"], varied, "reward.vared is not one of"),
        (["hardware.processes=2"], varied, "Set hardware.processes=1, or put the function in a module"),
        (["hardware/deepspeed=zero2"], varied, "Set hardware/deepspeed=none"),
        (["launcher=slurm"], varied, "Set launcher=local"),
    ],
)
def test_bad_input_is_raised_before_a_folder_is_made(unrewarded, overrides, reward, message):
    with pytest.raises(api.UserError, match=re.escape(message)):
        api.train(*unrewarded, *overrides, reward=reward)
    assert not Path("outputs").exists()


def test_a_dry_run_with_own_config_files(unrewarded, capfd):
    Path("my conf/reward").mkdir(parents=True)
    Path("my conf/reward/mine.yaml").write_text("mine: {_target_: exp.rewards.shape.Length}")
    assert api.train(*unrewarded, "--config-dir", "my conf", "reward=mine", "dry_run=true", reward=varied) is None
    shown = capfd.readouterr().out
    assert "mine: " in shown and "varied: " in shown and "The dry run passed" in shown
    assert not Path("outputs").exists()


def test_released_folders_open_without_torch(tmp_path):
    unpack(tmp_path, "finished", "sweep", *cases.STOPPED)
    stopped = [f"runs/{name}" for name in cases.STOPPED]
    shown = python(
        "import sys, exp\n"
        f"for run in map(exp.load, {[*cases.FINISHED_RUNS, *stopped]}):\n"
        "    run.samples, run.evals, run.metrics, dict(run.config)\n"
        "    print(run.status)\n"
        "print('torch' in sys.modules)"
    )
    assert shown.split() == ["finished"] * len(cases.FINISHED_RUNS) + ["interrupted"] * len(stopped) + ["False"]
    run = api.load("runs/finished")
    assert run.metrics["reward"].tolist() == [row["reward"] for row in logged_steps(run.path)]
    assert len(run.generate(cases.QUESTIONS)) == 2
    for folder, message in [("runs/sweep", "such as runs/sweep/0"), ("runs", "not a run's folder")]:
        with pytest.raises(api.UserError, match=message):
            api.load(folder)


@pytest.mark.slow
def test_two_ranks_between_runs_in_this_process(small, run):
    first = api.train(*small)
    before = process_state()
    with ThreadPoolExecutor(1) as pool:
        two = pool.submit(api.train, *small, "hardware.processes=2").result()
    assert process_state() == before
    assert_same_weights(two.path, run("hardware.processes=2"))
    assert_same_run(api.train(*small).path, first.path)


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
@pytest.mark.skipif(bool(cluster.why_not()), reason=str(cluster.why_not()))
def test_slurm_returns_a_queued_run_or_waits(small, exp):
    with cluster.slurm():
        run = api.train(*small, "launcher=slurm", "launcher.options.hold=true")
        assert run.status == "queued" and run.metrics.empty
        assert exp("cancel", run.path).status == 0
        assert api.train(*small, "launcher=slurm", "launcher.wait=true", f"run_dir={run.path}") == run
        assert run.status == "finished"


def test_a_process_that_has_made_only_a_partial_state_can_train(small):
    AcceleratorState._reset_state(reset_partial_state=True)
    PartialState(cpu=True)
    assert api.train(*small, "trainer.max_steps=1").status == "finished"
    assert not AcceleratorState._shared_state
    PartialState._reset_state()
