"""From a composed config to the one that the workers get, before the run exists.

The settings are checked, quickest first. Then the data and the model are read, to settle what the user has left open.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from exp.config.components import build, checked
from exp.config.deepspeed import possible_stages, with_file_read
from exp.config.flat import merged, value_of, with_value
from exp.config.limits import check_limits
from exp.config.measures import refuse_bounds_and_best_step, with_bounds_checked, with_preference_checked
from exp.config.once import once
from exp.config.open_settings import AUTO, filled, is_open, overruled
from exp.config.parts import refuse_parts, with_parts_checked
from exp.config.scale import QUICK_COMPLETION_LENGTH, is_small, with_sizes
from exp.config.schema import ACCURACY, SAMPLING_FIELDS, RewardConfig, RunConfig
from exp.errors import UserError
from exp.launch.hardware import Cpu, Machine, declared_machine, resolve_hardware
from exp.launch.rehearsal import rehearsing
from exp.launch.slurm.chain import awaited_run, config_to_check
from exp.launch.slurm.script import check_launcher
from exp.launch.stored_runs import (
    SHARED_BY_ROWS,
    begun_run,
    hardware_as_begun,
    with_rules_as_begun,
    with_sizes_as_begun,
)
from exp.launch.zero import with_stage_as_begun, with_stage_chosen
from exp.runs.lineage import with_merged_precision
from exp.runs.trackers.sender import check_tracker
from exp.worker.process import prepare_environment, quick_imports

if TYPE_CHECKING:
    from exp.training.estimates.facts import Facts

if TYPE_CHECKING:
    from exp.training.estimates.facts import Facts

_ASK_FOR_A_BOX = "Put your final answer within \\boxed{}."
_OVERLONG = "trl.rewards.get_soft_overlong_punishment"


def fitted_config(given: RunConfig, machine: Machine | None = None) -> RunConfig:
    """The config that the workers will get. With no `machine`, it is for the one that `hardware` describes."""
    machine = machine or declared_machine(given.hardware)
    if run := begun_run(given):
        given, facts = with_stage_as_begun(with_sizes_as_begun(given, run), run), None
    else:
        config = complete_config(given, machine)  # whose checks answer before any data is read
        facts = None if config.dataset.rules.keeps_saved_defaults else _survey(config)
        given = _with_prompting(_with_rewards_of_sets(_with_rewards(given, facts), facts), facts) if facts else given
    config = complete_config(given, machine, facts)
    if not config.reward and build(config.algo, "algo").needs_reward:
        raise _no_reward("The data has", "Choose one")
    staged = with_stage_chosen(given, config, machine, facts)  # which needs the sizes, and which the checks depend on
    return config if staged is given else complete_config(staged, machine, facts)


def _survey(config: RunConfig) -> "Facts | None":
    if awaited_run(config.dataset.arguments.get("path"), config):
        return None

    if not config.dry_run and config.launcher.name == "local":
        from exp.rewards.code.reward import check_sandbox

        check_sandbox(config.reward)  # before the data, which may take long

    def survey() -> "Facts | None":
        with rehearsing(config_to_check(config)) as job:
            return build(config.algo, "algo").survey(job)

    read = config.model_dump(include={"model", "dataset", "reward", "env", "algo", "eval", "scale"})
    options = [config.trainer.get(name) for name in ("chat_template_kwargs", "max_length")]
    return once(("survey", repr([read, options])), survey)


def _with_rewards(config: RunConfig, facts: "Facts") -> RunConfig:
    """Data with right answers or tests brings its reward."""
    for key, part in facts.training_parts.items() if config.reward_is_open else ():
        if key and value_of(config, f"{key}.rewards"):
            continue
        if key and not part.rewards:
            raise _no_reward(f"{key} has", f"List one in {key}.rewards")
        for name, settings in part.rewards.items():
            if name not in config.reward:
                origin = "the data's columns call for it"
                config = overruled(config, f"reward.{name}", RewardConfig.model_validate(settings), origin)
        config = overruled(config, f"{key}.rewards", list(part.rewards), "its columns call for it") if key else config
    return config


def _with_rewards_of_sets(config: RunConfig, facts: "Facts") -> RunConfig:
    """The run's own rewards score a set that is like its data. One with other answers or tests brings its own."""
    known = {*config.reward, *(name for part in facts.training_parts.values() for name in part.rewards)}
    for key, part in facts.sets.items():
        if is_open(config, f"{key}.rewards") and part.rewards.keys() - known:
            config = overruled(config, f"{key}.rewards", list(part.rewards), "its columns call for it")
            config = overruled(
                config, f"{key}.reward", merged(dict(part.rewards), value_of(config, f"{key}.reward")), ""
            )
    return config


def _no_reward(subject: str, advice: str) -> UserError:
    return UserError(
        f"{subject} no right answers or tests, so the reward is yours to choose. {advice}: a reward model "
        "(reward=rm reward.rm.path=...), a judge (reward=judge), or your function (reward=custom "
        "reward.custom.function=my_module.fn). For answers in a column of another name, set dataset.columns.answer."
    )


def _with_prompting(config: RunConfig, facts: "Facts") -> RunConfig:
    """A right answer must not score 0 for lack of a tag or a box that nothing asked for."""
    for key, part in facts.parts.items():
        prompt = f"{key or 'dataset'}.system_prompt"
        is_unasked = part.needs_a_mark and not part.asks_for_a_mark and is_open(config, prompt)
        if is_unasked and any(_looking_for_marks(config, key)):
            config = filled(config, prompt, _ASK_FOR_A_BOX, "so that an answer in words can be found")
    if facts.system_message and config.dataset.system_role == "system":
        return filled(config, "dataset.system_prompt", facts.system_message, SHARED_BY_ROWS)
    return config


def _looking_for_marks(config: RunConfig, part: str) -> Iterator[str]:
    """The keys of that part's rewards that look for a marked answer first, unless they are told otherwise."""
    for name in value_of(config, f"{part}.rewards") or config.reward:
        own = value_of(config, f"{part}.reward.{name}") or {}
        settings = own if "_target_" in own else config.reward[name].model_dump() | own
        if settings["_target_"] == ACCURACY and settings.get("extract", AUTO) == AUTO:
            yield f"{part}.reward.{name}" if own else f"reward.{name}"


def complete_config(config: RunConfig, machine: Machine, facts: "Facts | None" = None) -> RunConfig:
    """Checked, and with every default written out. Without `facts` from the data, the sizes are the usual ones."""
    check_limits(config)
    check_launcher(config)
    check_tracker(config.tracker)
    config = with_preference_checked(with_bounds_checked(with_rules_as_begun(config)))
    hardware = resolve_hardware(config.hardware, replace(machine, cpu=_cpu_of(config, machine.cpu)))
    hardware = hardware.model_copy(update={"deepspeed": with_file_read(hardware.deepspeed)})
    if hardware.deepspeed.stage == AUTO:  # until `fitted_config` has an estimate
        hardware = with_value(hardware, "deepspeed.stage", possible_stages(config.model, hardware)[-1])
    prepare_environment(hardware)
    with quick_imports():
        update = {"hardware": hardware, "dataset": checked(config.dataset, "dataset")}
        config = config.model_copy(update=update | {"env": config.env and checked(config.env, "env")})
        config = _with_rewards_checked(config, [name for name in config.reward if name not in _overlong(config)])
        checked(config.algo, "algo")
    config = _sized(with_merged_precision(config), facts)
    config = _with_rewards_checked(_with_overlong_sized(config), _overlong(config))
    return _checked_by_algorithm(with_parts_checked(config.model_copy(update={"algo": checked(config.algo, "algo")})))


def _cpu_of(config: RunConfig, here: Cpu) -> Cpu:
    """A run computes as it began to, on any CPU. A login node's says nothing of a cluster's bfloat16."""
    if (saved := hardware_as_begun(config)).get("device") == "cpu":
        return Cpu(bool(saved.get("bf16")), bool(saved.get("onednn")))
    return here if config.launcher.name == "local" else replace(here, bf16=False)


def _with_rewards_checked(config: RunConfig, names: Collection[str]) -> RunConfig:
    rewards = {name: checked(config.reward[name], f"reward.{name}") for name in names}
    return config.model_copy(update={"reward": config.reward | rewards})


def _sized(config: RunConfig, facts: "Facts | None") -> RunConfig:
    from exp.algos.base import Algorithm  # here, so that the checks before it don't wait for transformers

    algorithm = build(config.algo, "algo")
    if not isinstance(algorithm, Algorithm):
        raise UserError(f"algo._target_={config.algo.target} must be a subclass of exp.algos.base.Algorithm.")
    if config.scale == "full" and algorithm.full_sizes is None:
        raise UserError(f"{config.algo.target} has no full_sizes for scale=full. Define them, or set scale=quick.")
    config = algorithm.with_fitted_sizes(config, facts) if facts else config
    return with_sizes(config, (not is_small(config) and algorithm.full_sizes) or algorithm.quick_sizes)


def _overlong(config: RunConfig) -> list[str]:
    return [name for name, reward in config.reward.items() if reward.target == _OVERLONG]


def _with_overlong_sized(config: RunConfig) -> RunConfig:
    """It punishes the last fifth before the limit on replies. A limit that is no number has a check of its own."""
    limits = [*map(config.trainer.get, ("max_completion_length", "response_length")), config.eval.max_new_tokens]
    limit = next((each for each in limits if isinstance(each, int)), QUICK_COMPLETION_LENGTH)
    for key in (f"reward.{name}" for name in _overlong(config)):
        config = filled(config, f"{key}.max_completion_len", limit, "the limit on replies")
        own = value_of(config, f"{key}.max_completion_len")
        config = filled(config, f"{key}.soft_punish_cache", isinstance(own, int) and max(1, own // 5), "a fifth of it")
    return config


def _checked_by_algorithm(config: RunConfig) -> RunConfig:
    from exp.models.export import check_hub_access
    from exp.models.policy import check_model

    algorithm = build(config.algo, "algo")
    if algorithm.needs_reward and not config.reward and not config.reward_is_open:
        raise UserError(f"algo={algorithm.name} needs a reward. Choose one in place of reward=none.")
    if not algorithm.takes_parts:
        refuse_parts(config, algorithm.name)
        refuse_bounds_and_best_step(config, algorithm.name)
    if config.hardware.samplers and not algorithm.takes_samplers:
        raise UserError(
            f"hardware.samplers is for algorithms that sample as they train (grpo, rloo, ppo and distill), and "
            f"algo={algorithm.name} is not one. Set hardware.samplers=0."
        )
    config = algorithm.complete(config)
    check_model(config.model, config.hardware)
    check_hub_access(config.export)
    return config.model_copy(update={"name": config.name or algorithm.name})


def derived_keys(given: RunConfig, completed: RunConfig) -> list[str]:
    """The sizes and hardware that the user left open, and that follow from other settings."""
    values = completed.model_dump()
    keys = [f"{section}.{name}" for section in ("trainer", "eval", "hardware") for name in values[section]]
    keys += [key for key in completed.origins if key not in keys and "reward" not in key.split(".")]
    return [
        key
        for key in keys
        if is_open(given, key)
        and (value_of(given, key) != value_of(completed, key) or key.removeprefix("eval.") in SAMPLING_FIELDS)
        and not key.endswith((".system_prompt", ".rewards"))
    ]
