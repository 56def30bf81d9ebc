"""Everything that can be checked before a run exists, quickest first."""

from exp.config.bounds import with_bounds_checked
from exp.config.components import build, checked
from exp.config.deepspeed import with_file_read
from exp.config.limits import check_limits
from exp.config.parts import refuse_parts, with_parts_checked
from exp.config.peak import refuse_bounds_and_peak
from exp.config.preferences import with_preference_checked
from exp.config.scale import with_sizes
from exp.config.schema import RunConfig
from exp.config.trainer import RENAMED
from exp.errors import UserError
from exp.launch.claim import reading_as_begun
from exp.launch.hardware import Machine, resolve_hardware
from exp.launch.slurm.script import check_launcher
from exp.trackers.settings import check_tracker
from exp.worker.environment import prepare_environment, quick_imports


def complete_config(config: RunConfig, machine: Machine) -> RunConfig:
    """The config that the workers will get: checked, and with every default written out."""
    check_limits(config)
    check_launcher(config)
    check_tracker(config.tracker)
    config = with_preference_checked(with_bounds_checked(reading_as_begun(config)))
    hardware = resolve_hardware(config.hardware, machine)
    hardware = hardware.model_copy(update={"deepspeed": with_file_read(hardware.deepspeed)})
    prepare_environment(hardware)
    with quick_imports():
        update = {
            "hardware": hardware,
            "dataset": checked(config.dataset, "dataset"),
            "reward": {name: checked(reward, f"reward.{name}") for name, reward in config.reward.items()},
            "env": config.env and checked(config.env, "env"),
            "algo": checked(config.algo, "algo"),
        }
        config = with_parts_checked(config.model_copy(update=update))
    return _checked_by_algorithm(config)


def _checked_by_algorithm(config: RunConfig) -> RunConfig:
    # Imported here, so that the checks above answer without waiting for transformers.
    from exp.algos.base import Algorithm
    from exp.models.export import check_hub_access
    from exp.models.policy import check_model

    algorithm = build(config.algo, "algo")
    if not isinstance(algorithm, Algorithm):
        raise UserError(f"algo._target_={config.algo.target} must be a subclass of exp.algos.base.Algorithm.")
    if algorithm.needs_reward and not config.reward:
        raise UserError("reward=none is for algo=distill. Choose a reward, such as reward=accuracy.")
    if not algorithm.takes_parts:
        refuse_parts(config, algorithm.name)
        refuse_bounds_and_peak(config, algorithm.name)
    if config.scale == "full":
        if algorithm.full_sizes is None:
            raise UserError(f"{config.algo.target} has no full_sizes for scale=full. Define them, or set scale=quick.")
        config = with_sizes(config, algorithm.full_sizes)
    config = algorithm.complete(config)
    check_model(config.model, config.hardware)
    check_hub_access(config.export)
    return config.model_copy(update={"name": config.name or algorithm.name})


def derived_keys(given: RunConfig, completed: RunConfig) -> list[str]:
    """The settings that the user left open and `complete_config` filled in."""
    before, after = given.model_dump(), completed.model_dump()
    stated = {RENAMED[name][0] for name in given.trainer.keys() & RENAMED.keys()}
    return [
        f"{section}.{name}"
        for section in ("trainer", "eval", "hardware")
        for name, value in after[section].items()
        if before[section].get(name) in (None, "auto") and value != before[section].get(name) and name not in stated
    ]
