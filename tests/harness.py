"""Ways to run the product from a test."""

import json
import os
import subprocess
import sys
from pathlib import Path

import hydra
import torch
from safetensors.torch import load_file

from exp.config.compose import CONF_DIR, register_base, to_run_config
from exp.launch.checks import complete_config
from exp.launch.hardware import Machine

TESTS = Path(__file__).parent
ENVIRONMENT = {**os.environ, "PYTHONPATH": f"{TESTS}:{TESTS / 'plain_install'}"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
DEVICE = torch.device(os.environ.get("EXP_TEST_DEVICE", "cpu"))  # `make gpu-check` sets cuda
ONE_DEVICE = Machine(gpus=int(DEVICE.type == "cuda"), bf16=False)


def compose(*overrides):
    register_base()
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        return to_run_config(hydra.compose("config", list(overrides)))


def complete(*overrides, machine=None):
    return complete_config(compose(*overrides), machine or ONE_DEVICE)


def start(*arguments, launcher=(sys.executable,), module="exp.run", **options):
    command = [*launcher, "-m", module, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **{"env": ENVIRONMENT, **pipes, **options})


def finish(process, timeout=300):
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.terminate()
        raise
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def execute(*arguments, **options):
    return finish(start(*arguments, **options))


def read(path):
    text = Path(path).read_text()
    return [json.loads(line) for line in text.splitlines()] if str(path).endswith(".jsonl") else json.loads(text)


def final_weights(run):
    return load_file(next((run / "final_model").glob("*.safetensors")))


def assert_same_weights(run, other, tolerance=0.0):
    torch.testing.assert_close(final_weights(run), final_weights(other), rtol=0, atol=tolerance)
