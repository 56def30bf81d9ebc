"""Ordinary runs of `exp` for the parts, and which paths they took."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.gpu_check.check import Check
from exp.patching import environment
from exp.run import main
from exp.runs.folder import RunFolder
from exp.worker.process import output_to

_LOG_LINES = 40
_FALLBACKS = {  # as a rank's log words them. Past its limit on recompiling, torch runs flex attention unfused.
    "cuda_graphs": r"CUDA graphs are not used.*",
    "flex_attention": r"Flex attention is not used.*|flex_attention called without torch\.compile",
}


def common_settings(check: Check, model: str, overrides: Sequence[str] = ()) -> list[str]:
    """bfloat16 on the task of even tokens. DeepSpeed gets two ranks if there are two devices."""
    devices = torch.cuda.device_count() if check.device == "cuda" else 2
    processes = min(devices, 2) if any(override.startswith("hardware/deepspeed") for override in overrides) else 1
    return [
        *(f"hardware.device={check.device}", f"hardware.processes={processes}"),
        *(f"model.path={model}", "model.dtype=bfloat16", "dataset.eval_size=2", "eval.samples=1"),
        *("reward=custom", "reward.custom.function=benchmarks.gpu_check.shapes.even_share"),
        *(f"trainer.max_completion_length={8 if check.tiny else 32}", *overrides),
    ]


def train(check: Check, settings: Sequence[str], name: str = "run") -> RunFolder:
    """In this process, which saves importing the libraries again."""
    folder, terminal = RunFolder(check.folder / name), check.folder / f"{name}-terminal"
    with environment(os.environ), output_to(terminal):
        status = main([*settings, f"run_dir={folder.path}"])
    _conclude(status, terminal.read_text(), folder)
    record_paths(check, terminal.read_text())
    return folder


def command(module: str, arguments: Sequence[str], folder: RunFolder | None = None) -> str:
    """Run `python -m module` in a new process, and return what it printed."""
    words = [sys.executable, "-m", module, *arguments]
    result = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    _conclude(result.returncode, result.stdout, folder)
    return result.stdout


def record_paths(check: Check, printed: str) -> None:
    """A run that leaves a fast path says why in a note. The models here give it no cause to."""
    notes = re.findall(r"^(?:note|warning) +(.*)", printed, re.MULTILINE)
    stock = {note: match[1] for note in notes if (match := re.search(r"the stock (path|sampler|update) is used", note))}
    fast = {f"fast_{stage}": not {"path", stage} & set(stock.values()) for stage in ("sampler", "update")}
    check.record(**fast, notes=notes)
    for note in stock:
        check.require(False, f"The run left the fast path: {note}")
    _record_kernel(check, "cuda_graphs", fast["fast_sampler"])
    _record_kernel(check, "flex_attention", fast["fast_update"])


def _record_kernel(check: Check, name: str, on_its_path: bool) -> None:
    """On a GPU, a fast path uses its kernel unless some rank logs why not."""
    logs = "\n".join(log.read_text(errors="replace") for log in check.folder.rglob("rank*.log"))
    fallbacks = dict.fromkeys(re.findall(_FALLBACKS[name], logs))
    check.record(**{name: check.device == "cuda" and on_its_path and not fallbacks})
    for fallback in fallbacks:
        check.require(False, fallback)


def adapter(folder: Path) -> dict[str, torch.Tensor]:
    return load_file(folder / "adapter_model.safetensors")


def distance(weights: dict[str, torch.Tensor], others: dict[str, torch.Tensor]) -> float:
    squares = [(weights[name].cpu().double() - others[name].cpu().double()).square().sum() for name in others]
    return float(torch.stack(squares).sum().sqrt())


def _conclude(status: int, printed: str, folder: RunFolder | None) -> None:
    print(printed)
    if status:
        for log in sorted(folder.logs.glob("rank*.log"), reverse=True) if folder else ():
            print(f"{log.name}:", *log.read_text(errors="replace").splitlines()[-_LOG_LINES:], sep="\n")
        errors = re.findall(r"^Error: (.*)", printed, re.MULTILINE)
        raise RuntimeError(f"exp ended with status {int(status)}. {' '.join(errors)}")
