"""What this machine has, and whether the libraries that training needs can be imported."""

import importlib
import platform
import tomllib
from importlib import metadata

import torch
from packaging.requirements import Requirement

from benchmarks.gpu_check.check import Check
from benchmarks.gpu_check.process import ROOT

_MODULES = ("exp.run", "exp.algos.grpo", "exp.algos.ppo", "exp.launch.torchrun", "deepspeed")
_UNUSED = {"reasoning-gym"}  # by any part, and it brings many packages of its own


def run(check: Check) -> None:
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    requirements = [needed for needed in map(Requirement, declared) if needed.name not in _UNUSED]
    versions = {needed.name: _version(needed.name) for needed in requirements}
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    python, names = platform.python_version(), ", ".join(gpu.name for gpu in gpus)
    check.record(
        summary=f"Python {python}, torch {torch.__version__}, {names or 'no GPU'}",
        python=python,
        cuda=torch.version.cuda,
        gpus=[{"name": gpu.name, "memory_gb": round(gpu.total_memory / 1e9, 1)} for gpu in gpus],
        packages=versions,
    )
    for needed in requirements:
        found = versions[needed.name]
        fits = found is not None and needed.specifier.contains(found, prereleases=True)
        check.require(fits, f"exp needs {needed}, and this Python has {found or 'none'}. Add it to the wheels.")
    for module in _MODULES:
        try:
            importlib.import_module(module)
        except Exception as error:
            check.require(False, f"{module} can't be imported: {error!r}")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
