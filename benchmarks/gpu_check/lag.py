"""A lagged run, whose reward answers late from another thread, must learn, and resume with what was in flight."""

import asyncio
import random

from benchmarks.gpu_check import learning, resume
from benchmarks.gpu_check.check import Check
from benchmarks.gpu_check.shapes import even_share

_SETTINGS = ("algo.lag=2", f"reward.custom.function={__name__}.late_even_share")


async def late_even_share(completion_ids: list[list[int]]) -> list[float]:
    await asyncio.sleep(random.SystemRandom().uniform(0, 0.5))
    return even_share(completion_ids)


def run(check: Check, what: str) -> None:
    {"learning": learning, "resume": resume}[what].run(check, *_SETTINGS)
