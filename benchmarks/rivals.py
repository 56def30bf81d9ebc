"""The trainers that this checkout is measured against: exp at an earlier commit, and stock TRL at its fastest."""

import math
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.measure import Trial
from benchmarks.table import required
from benchmarks.workloads import WORKLOADS
from exp.launch.hardware import this_cpu


def source_at(commit: str, folder: Path) -> str:
    archive = subprocess.run(["git", "archive", commit, "src", "conf"], stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return str(folder / "src")


@dataclass(frozen=True)
class TrlSettings:
    dtype: str
    tokens: int  # in a micro-batch

    def for_rows(self, rows: int, row_tokens: int) -> dict[str, str | int]:
        """With the power of two of rows that comes nearest to those tokens."""
        doublings = max(0, round(math.log2(self.tokens / row_tokens)))
        return {"dtype": self.dtype, "micro_batch": min(rows, 2**doublings)}


def fastest_trl(base: Trial) -> TrlSettings:
    """Steps of one short group: in each precision, then at other micro-batches for as long as the update gains."""
    shape = WORKLOADS["probe"]

    def probe(dtype: str, micro_batch: int) -> tuple[float, float]:
        settings = {"dtype": dtype, "micro_batch": micro_batch}
        trial = replace(base, runner="run_trl", workload="probe", steps=1, prompts=1, settings=settings)
        result = required(trial, f"TRL, {dtype}, batch {micro_batch}")
        return result.step, result.update

    dtypes = ["bfloat16"] if base.device == "cuda" else ["float32", "bfloat16"] if this_cpu().bf16 else ["float32"]
    (_, update), dtype = min((probe(dtype, 2), dtype) for dtype in dtypes)
    best = 2
    for sizes in ((4, 8), (1,)):
        for size in sizes if best == 2 else ():
            if (tried := probe(dtype, size)[1]) >= update:
                break
            best, update = size, tried
    print(f"TRL is fastest as by --trl {dtype} {best * shape.row_tokens}", flush=True)
    return TrlSettings(dtype, best * shape.row_tokens)
