"""Fill in what a composed config leaves to its data: the rewards, and the settings of each source and named set.

A dataset's file may say what it `brings`: `rewards`, an `env`, and sampling for `eval`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import hydra
import yaml
from hydra.errors import MissingConfigException
from omegaconf import OmegaConf

from exp.config.components import INSTRUCTIONS
from exp.config.flat import Settings, merged
from exp.config.open_settings import AUTO, LENGTH
from exp.config.parts import MIX, UNFILTERED
from exp.config.schema import AGENT, SAMPLING_FIELDS, TOOLS
from exp.config.shipped import CONF_DIR, is_users_prompt
from exp.config.suggest import did_you_mean
from exp.errors import UserError

# Given `model.path`, and whether the command names data of its own: the settings that the model's run passes on
Inherited = Callable[[Any, bool], Settings]

_BROUGHT = "the dataset brings it"
_OF_FILES = ("rm", "accuracy", "code", "instructions")  # setting one of their keys is as good as choosing them
_EVAL = "exp.algos.evaluate.Evaluate"
_UNPROMPTED = ("exp.algos.offline.reward_model.TrainRewardModel", "exp.algos.pairs.MakePairs")
_COMPLAINTS = "complaints"
_REVIEWS = "exp.data.named.reviews.load_reviews"
_OF_THE_DEMONSTRATION = "the demonstration's"
_WITHOUT_GROUPS = ("exp.algos.ppo.PPO", _EVAL)
_OF_GROUPS = ("num_generations", "beta")
_OF_SAMPLING = ("max_completion_length", "temperature")


def plain(node: Any) -> Any:
    """With interpolations left as they are written."""
    return OmegaConf.to_container(node, resolve=False)


class Groups:
    def __init__(self, search_path: Sequence[str]) -> None:
        """`search_path` holds the overrides that tell Hydra of the user's own files, unless it knows of them."""
        self._search_path = list(search_path)

    def read(self, group: str, choice: str) -> Settings | None:
        shipped = {file.stem: file for file in (CONF_DIR / group).glob("*.yaml")}
        if file := shipped.get(str(choice)):  # Hydra looks there first, and composing takes far longer than reading
            return dict(plain(OmegaConf.load(file)))
        try:
            return dict(plain(hydra.compose(f"{group}/{choice}", self._search_path))[group])
        except MissingConfigException:
            return None

    def required(self, group: str, choice: str, setting: str) -> Settings:
        if (settings := self.read(group, choice)) is None:
            known = sorted(file.stem for file in (CONF_DIR / group).glob("*.yaml"))
            raise UserError(
                f"{setting}: there is no {group}={choice}.{did_you_mean(str(choice), known)}\n"
                f"Choices: {', '.join(known)}"
            )
        return settings

    def reward(self, name: str, given: Any, setting: str = "reward") -> Any:
        """The settings that are given for it, over those of its file."""
        if not isinstance(given or {}, dict) or "_target_" in (given or {}):
            return given
        return merged(self.required("reward", name, setting)[name], given or {})


def inherit_nothing(model: Any, names_data: bool) -> Settings:
    return {}


def with_choices(values: Settings, groups: Groups, inherited: Inherited) -> Settings:
    """What has another shape than a section's is left to the schema's message."""
    if not all(
        isinstance(values.get(name), dict) for name in ("model", "dataset", "reward", "algo", "eval", "trainer")
    ):
        return values
    values["origins"], values["reward_is_open"] = {}, _leaves_reward_open(values["reward"])
    values = _with_data(values, groups, inherited)
    dataset = values["dataset"]
    if dataset.get("_target_") == INSTRUCTIONS:
        dataset = values["dataset"] = _with_prompts(groups, dataset, "dataset")
    brings = dataset.pop("brings", None) or {}
    rewards = _fill_in_sources(values, groups) if dataset.get("_target_") == MIX else brings.get("rewards", [])
    if values["reward_is_open"]:
        rewards = ["rm"] if dataset.get("_target_") == _REVIEWS else rewards
        _bring_rewards(values, groups, brings, rewards)
    values = _with_demonstration(values, groups) if _is_demonstration(values) else values
    _bring_sampling(values, brings.get("eval", {}))
    for name, given in _named(values["eval"].get("sets")):
        values["eval"]["sets"][name] = _named_set(values, groups, name, given)
    return values


def _leaves_reward_open(rewards: Settings) -> bool:
    is_default = rewards.pop(AUTO, False)
    return bool(is_default) and ("rm" in rewards or not any("_target_" in given for _, given in _named(rewards)))


def _with_data(values: Settings, groups: Groups, inherited: Inherited) -> Settings:
    """With no data named, it is that of the run that trained the model, or else one that is built in."""
    names_data = not values["dataset"].pop(AUTO, False) or "_target_" in values["dataset"]
    passed_on, target = inherited(values["model"].get("path"), names_data), values["algo"].get("_target_")
    if target != _EVAL:
        passed_on.pop("eval", None)
    if not values["reward_is_open"] or not passed_on.get("reward"):
        passed_on = {key: value for key, value in passed_on.items() if key not in ("reward", "preference")}
    if names_data and (target in _UNPROMPTED or values["dataset"].get("_target_") == MIX):
        return values
    for section, settings in passed_on.items():
        stated = values.get(section)
        if isinstance(stated, dict) and section == "eval":
            stated = {key: value for key, value in stated.items() if value not in (None, AUTO, {})}
        values[section] = merged(settings, stated or {}) if isinstance(settings, dict) else stated or settings
    values["reward_is_open"] &= "reward" not in passed_on
    if not names_data and not passed_on:
        choice = "reviews" if _lacks_reward_model(values) else _COMPLAINTS
        values["dataset"] = merged(groups.required("dataset", choice, "dataset"), values["dataset"])
    return values


def _bring_rewards(values: Settings, groups: Groups, brings: Settings, names: list[str]) -> None:
    given = values["reward"]
    if brings.get("env") and not values.get("env"):
        values["env"] = groups.required("env", brings["env"], "env")
    if (env := values.get("env")) and isinstance(env, dict) and env.get("_target_") != TOOLS:
        names = names if env.get("_target_") == AGENT and (names or env.get("command")) else ["env"]
    if "rm" in given or not names:
        names = [name for name in given if name in _OF_FILES]
    values["origins"] |= {f"reward.{name}": _BROUGHT for name in names if name not in given}
    values["reward"] = {name: groups.reward(name, given.get(name)) for name in names} | {
        name: settings for name, settings in given.items() if name not in names
    }
    is_mix = values["dataset"].get("_target_") == MIX  # whose sources may each have more to bring
    values["reward_is_open"] = not names or (is_mix and "rm" not in given)


def _bring_sampling(values: Settings, sampling: Settings) -> None:
    neutral = UNFILTERED if "temperature" in sampling else {}
    section = values["eval"]
    for name, value in (neutral | sampling).items():
        if section.get(name) in (None, AUTO) and not (name == "max_new_tokens" and _has_reply_limit(values)):
            section[name] = value
            values["origins"] |= {} if name in neutral else {f"eval.{name}": _BROUGHT}
    for name in ("every", "samples", *SAMPLING_FIELDS):
        if section.get(name) == AUTO:
            del section[name]


def _has_reply_limit(values: Settings) -> bool:
    return "max_completion_length" in values["trainer"]


def _fill_in_sources(values: Settings, groups: Groups) -> list[str]:
    """Returns the rewards that they list or bring."""
    dataset = values["dataset"]
    names: list[str] = []
    for name, given in _named(dataset.get("sources")):
        shared = {"dataset": "file", "path": "${dataset.path}"} if dataset.get("path") else {"dataset": name}
        choice = shared if "dataset" not in given and "_target_" not in given else {}
        source = dataset["sources"][name] = _dataset(groups, choice | given, f"dataset.sources.{name}")
        brought = (source.pop("brings", None) or {}).get("rewards")
        if values["reward_is_open"] and "rm" not in values["reward"] and not source.get("rewards"):
            source["rewards"] = brought
        names += source["rewards"] if isinstance(source.get("rewards"), list) else []
    return list(dict.fromkeys(names))


def _named_set(values: Settings, groups: Groups, name: str, given: Settings) -> Settings:
    where = f"eval.sets.{name}"
    part = _dataset(groups, given if "_target_" in given else {"dataset": name} | given, where)
    brings, own = part.pop("brings", None) or {}, dict(_named(part.get("reward")))
    dataset = values["dataset"]
    if "system_prompt" not in part:
        keys = ("system_prompt", "system_role") if is_users_prompt(dataset.get("system_prompt")) else ()
        part = {key: dataset[key] for key in keys if key in dataset} | part
    if "max_completion_length" in part:  # its other name
        part["max_new_tokens"] = part.pop("max_completion_length")
    for key, value in (brings.get("eval", {}) | brings.get("set", {})).items():
        if part.get(key) is None:
            part[key], values["origins"][f"{where}.{key}"] = value, _BROUGHT
    is_brought = not part.get("rewards") and brings.get("rewards")
    names = brings["rewards"] if is_brought else part["rewards"] if isinstance(part.get("rewards"), list) else []
    for reward in names:  # a benchmark is scored in its own way, whatever the run's reward of that name does
        if reward not in values["reward"] or (is_brought and "eval" in brings):
            own[reward] = groups.reward(reward, own.get(reward), f"{where}.rewards")
    return part | ({"rewards": names} if names else {}) | {"reward": own}


def _dataset(groups: Groups, given: Settings, where: str) -> Settings:
    if not given.get("dataset"):
        return given
    if "_target_" not in given:
        given = merged(groups.required("dataset", given["dataset"], f"{where}.dataset"), given)
    elif (groups.read("dataset", given["dataset"]) or given)["_target_"] != given["_target_"]:
        raise UserError(f"{where}.dataset={given['dataset']} isn't the choice whose settings it has. Give it anew.")
    return _with_prompts(groups, given, where) if given.get("_target_") == INSTRUCTIONS else given


def _with_prompts(groups: Groups, given: Settings, where: str) -> Settings:
    """`dataset=instructions`, with the settings of the choice that gives its prompts beside its own."""
    choice = given.get("prompts") or ("file" if given.get("path") else _COMPLAINTS)
    if not (isinstance(choice, str) and choice.replace("-", "_").isidentifier()):
        raise UserError(f"{where}.prompts names a choice of dataset, such as hh. For a file, set {where}.path.")
    if "loader" in given:
        if (groups.read("dataset", choice) or given["loader"])["_target_"] != given["loader"].get("_target_"):
            raise UserError(f"{where}.prompts={choice} isn't the choice whose settings it has. Give {where} anew.")
        return given
    settings = groups.required("dataset", choice, f"{where}.prompts")
    if settings.get("_target_") in (MIX, INSTRUCTIONS, None):
        raise UserError(f"{where}.prompts can't be {choice}. Make dataset=instructions a source of a mix instead.")
    settings.pop("brings", None)
    return merged(settings, given, {"prompts": choice, "loader": {"_target_": settings["_target_"]}})


def _named(parts: Any) -> list[tuple[str, Settings]]:
    items = parts.items() if isinstance(parts, dict) else ()
    return [(name, given or {}) for name, given in items if isinstance(given or {}, dict)]


def _is_demonstration(values: Settings) -> bool:
    """The reviews under `reward=rm` with no model named. They alone get the settings of a recipe unasked."""
    return values["dataset"].get("_target_") == _REVIEWS and "rm" in values["reward"] and _lacks_reward_model(values)


def _lacks_reward_model(values: Settings) -> bool:
    """Whether `reward=rm` has no path, or no reward is chosen at all."""
    reward = values["reward"].get("rm", {} if values["reward_is_open"] and not values.get("env") else None)
    return isinstance(reward, dict) and reward.get("path", "???") == "???"


def _with_demonstration(values: Settings, groups: Groups) -> Settings:
    """Its task for any model, and its sizes for the model that they were chosen for."""
    file = CONF_DIR / "experiment" / "quickstart.yaml"
    recipe, model = yaml.safe_load(file.read_bytes()), values["reward"]["rm"]
    model |= {name: value for name, value in recipe["reward"].pop("rm").items() if model.get(name) in (None, "???")}
    values["origins"]["reward.rm"] = _OF_THE_DEMONSTRATION
    target = values["algo"].get("_target_")
    if "num_generations" not in values["trainer"] and target not in _WITHOUT_GROUPS:  # so it takes no bounds
        return values
    for name, bound in recipe["reward"].items():
        if isinstance(given := values["reward"].get(name) or {}, dict) and "_target_" not in given:
            values["reward"][name] = groups.reward(name, merged(bound, given))
            values["origins"][f"reward.{name}"] = _OF_THE_DEMONSTRATION
    is_its_model = values["model"].get("path") == groups.required("model", "smollm2_135m", "model")["path"]
    if is_its_model and values["scale"] in (AUTO, "quick"):
        values["origins"] |= {"scale": _OF_THE_DEMONSTRATION} if values["scale"] == AUTO else {}
        values["scale"] = "quick"
        _fill_from_demonstration(
            values, "trainer", {n: v for n, v in recipe["trainer"].items() if _size_applies(n, values, target)}
        )
        _fill_from_demonstration(values, "eval", recipe["eval"])
    return values


def _size_applies(name: str, values: Settings, target: str) -> bool:
    trainer = values["trainer"]
    if name == "max_steps" and any(trainer.get(key.removeprefix("trainer.")) for key in LENGTH):
        return False
    if name == "max_completion_length" and "response_length" in trainer:
        return False
    if name == "learning_rate" and not values["model"].get("lora", True):
        return False
    if name in _OF_GROUPS:
        return target not in _WITHOUT_GROUPS
    return name in _OF_SAMPLING or target != _EVAL


def _fill_from_demonstration(values: Settings, section: str, settings: Settings) -> None:
    for name, value in settings.items():
        stated = values[section].get(name, AUTO)
        if stated == AUTO or str(stated).startswith("${usually:"):
            values[section][name] = value
            values["origins"][f"{section}.{name}"] = _OF_THE_DEMONSTRATION
