"""`hardware/deepspeed=auto`: shard only as much as the run needs, since each stage adds communication to every pass."""

from typing import TYPE_CHECKING

from exp.config.components import build
from exp.config.deepspeed import STAGE, possible_stages
from exp.config.flat import value_of, with_value
from exp.config.once import once
from exp.config.open_settings import AUTO, overruled
from exp.config.schema import RunConfig
from exp.launch.hardware import Machine
from exp.launch.rehearsal import rehearsing
from exp.launch.slurm.chain import config_to_check
from exp.runs.folder import RunFolder
from exp.training.estimates.needs import device_capacity

if TYPE_CHECKING:
    from exp.training.estimates.facts import Facts

_USABLE = 0.7  # of a device's memory. The rest is for the estimate's error, and for the sampler's cache.


def with_stage_as_begun(given: RunConfig, run: RunFolder) -> RunConfig:
    """Its checkpoints are in that stage's format."""
    if given.hardware.deepspeed.stage != AUTO:
        return given
    origin = run.read_record().origins.get(STAGE, "")
    return overruled(given, STAGE, value_of(run.read_saved_config(), STAGE) or 0, origin)


def with_stage_chosen(given: RunConfig, sized: RunConfig, machine: Machine, facts: "Facts | None") -> RunConfig:
    """`sized` is `given` completed, with the highest stage that it can have."""
    deepspeed = given.hardware.deepspeed
    if deepspeed.stage != AUTO or deepspeed.path or not sized.hardware.deepspeed.is_on:
        return given
    stages = possible_stages(sized.model, sized.hardware)
    if deepspeed.has_own_settings:
        return overruled(given, STAGE, stages[-1], "since DeepSpeed has settings of yours")
    capacity = min(filter(None, [device_capacity(sized), machine.gpu_bytes]), default=None)
    if not (capacity and facts):
        return overruled(given, STAGE, stages[-1], "with no estimate of the memory")
    needs = {}
    for stage in stages:
        needs[stage] = _needed_bytes(with_value(sized, STAGE, stage), facts)
        if needs[stage] <= _USABLE * capacity:
            return overruled(given, STAGE, stage, f"the least sharding that fits {_USABLE:.0%} of a device's memory")
    return overruled(given, STAGE, min(needs, key=needs.__getitem__), "the sharding that needs the least memory")


def _needed_bytes(config: RunConfig, facts: "Facts") -> float:
    def needed() -> float:
        with rehearsing(config_to_check(config)) as job:
            return float(build(config.algo, "algo").least_memory(job, facts))

    return once(("memory", repr(config.model_dump(exclude={"seed", "name", "run_dir"}))), needed)
