import gc
import json
import os
import signal
import sys
from functools import partial
from types import SimpleNamespace

os.environ["HF_HUB_OFFLINE"] = "1"  # every model is built here
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE"  # no bfloat16, so that `auto` is float32 on every CPU

import datasets
import pytest
from hypothesis import settings

import tiny
from exp.__main__ import main as exp_main
from exp.run import main as run_main
from harness import PYTHONPATH, TESTS

sys.path += sorted({str(file.parent) for file in TESTS.glob("*/test_*.py")})  # some share their helpers

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def quick_collections():
    """Every trainer starts with a full collection, which would walk all that earlier tests and imports have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Prepared data and the user's key are kept there, by this process and by those that it starts."""
    datasets.config.HF_DATASETS_CACHE = tmp_path_factory.mktemp("cache")
    os.environ["HF_DATASETS_CACHE"] = str(datasets.config.HF_DATASETS_CACHE)
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("policy"), tiny.causal_lm())


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in tiny.PROMPTS))
    return path


@pytest.fixture(scope="session")
def small(policy, prompts):
    """Overrides for a run of a second or so."""
    return [
        *("hardware=cpu", f"model.path={policy}", "dataset=file", f"dataset.path={prompts}", "dataset.eval_size=8"),
        *("reward=custom", "reward.custom.function=user_rewards.varied", "eval.samples=2", "trainer.max_steps=3"),
        *("trainer.max_completion_length=6", "trainer.num_generations=4", "trainer.per_device_train_batch_size=4"),
    ]


@pytest.fixture
def flat_rewards_allowed(monkeypatch):
    """For a test of something else, whose reward gives all replies the same."""
    monkeypatch.setattr("exp.training.step.OnPolicyTrainer.learns_from_rewards_alone", False)


@pytest.fixture
def command_line(capfd, tmp_path, monkeypatch):
    """In this process, and in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)

    def call(main, *arguments):
        capfd.readouterr()
        status = main(list(map(str, arguments)))
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return call


@pytest.fixture
def cli(command_line):
    """`python -m exp.run`"""
    return partial(command_line, run_main)


@pytest.fixture
def exp(command_line):
    return partial(command_line, exp_main)


@pytest.fixture
def run(cli, small, tmp_path):
    """A small run that must succeed. Returns its folder."""

    def call(*overrides, name="run"):
        result = cli(*small, f"run_dir={name}", *overrides)
        log = tmp_path / name / "logs" / "rank0.log"
        assert result.status == 0, result.err + (log.read_text()[-3000:] if log.exists() else "")
        return tmp_path / name

    return call
