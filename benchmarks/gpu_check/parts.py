"""The parts by name. `python -m benchmarks.gpu_check.parts CHECK_JSON` runs one."""

import faulthandler
import importlib
import json
import signal
import sys
import traceback

from benchmarks.gpu_check.check import Check

_ZERO3 = "hardware/deepspeed=zero3"
PARTS: dict[str, tuple[object, ...]] = {  # a module of this package, and the arguments of its `run`
    "host": ("host",),
    "parity": ("parity",),
    "learn-grpo": ("learning", "algo=grpo"),
    "learn-ppo": ("learning", "algo=ppo"),
    "learn-zero3": ("learning", "algo=grpo", _ZERO3),
    "resume-grpo": ("resume",),
    "resume-deterministic": ("resume", "trainer.full_determinism=true"),
    "resume-zero3": ("resume", _ZERO3),
    "lag-learn": ("lag", "learning"),
    "lag-resume": ("lag", "resume"),
    "memory-lora": ("memory", "0.5b"),
    "memory-full": ("memory", "0.5b", "model.lora=null"),
    "memory-4b": ("memory", "4b", "model.gradient_checkpointing=true"),
    **{f"speed-{shape}-{n}": ("speed", shape, f"gpu-{n}") for shape in ("0.5b", "4b") for n in (256, 2048)},
    **{f"speed-{workload}": ("speed", "4b", workload) for workload in ("system", "episodes")},
    "speed-zero3": ("zero",),
    "tests-one-rank": (
        "suite",
        1,
        "rollout/test_sampler",
        "training/test_parity",
        "algos/test_ppo",
        "algos/test_variants",
    ),
    "tests-two-ranks": ("suite", 2, "training/test_ranks"),
}


def matching(word: str) -> list[str]:
    return [name for name in PARTS if name == word or name.startswith(f"{word}-")]


def perform(check: Check) -> None:
    module, *arguments = PARTS[check.part]
    importlib.import_module(f"benchmarks.gpu_check.{module}").run(check, *arguments)


def _main() -> None:
    check = Check(**json.loads(sys.argv[1]))
    with check.log.open("a") as log:
        faulthandler.enable(log)
        faulthandler.register(signal.SIGUSR1, log)  # sent at the time limit, to show where the part had got to
        try:
            perform(check)
        except (Exception, SystemExit) as error:
            last_line = next(reversed(str(error).strip().splitlines()), "")
            check.require(False, f"{type(error).__name__}: {last_line}")
            traceback.print_exc()


if __name__ == "__main__":
    _main()
