"""The settings of each part of a run's task: its dataset or the sources of its mix, and its named sets."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from exp.config.components import checked
from exp.config.flat import with_value
from exp.config.limits import check_part_limits
from exp.config.parse import parse
from exp.config.schema import (
    SAMPLING_FIELDS,
    DatasetConfig,
    EvalConfig,
    EvalSetConfig,
    PartConfig,
    RewardConfig,
    RunConfig,
    SourceConfig,
)
from exp.config.suggest import did_you_mean
from exp.errors import UserError

MIX = "exp.data.mix.load_mix"
# Data that has a temperature of its own, as a benchmark does, takes none of training's filters either.
UNFILTERED = EvalConfig().model_dump(include={*SAMPLING_FIELDS} - {"temperature"})
PartT = TypeVar("PartT", bound=PartConfig)

_current_part = ContextVar("current_part", default="")


@dataclass(frozen=True)
class PartSettings:
    """How one part is read, sampled and scored, with what it leaves out taken from the run."""

    key: str  # `dataset.sources.NAME` or `eval.sets.NAME`; empty for a plain dataset
    dataset: DatasetConfig
    reward: Mapping[str, RewardConfig]
    eval: EvalConfig
    training_limit: int | None = None  # of a reply, in tokens
    follows_preference: bool = True  # a set that chooses its rewards keeps their weights

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def is_set(self) -> bool:
        return self.key.startswith("eval.")

    @property
    def reply_limit(self) -> int:
        """Of one turn, in training or in evaluation."""
        return max(self.training_limit or 0, self.eval.max_new_tokens or 0)

    def limit_key(self, run_key: str) -> str:
        """The setting that limits this part's replies, where `run_key` limits a plain dataset's."""
        return f"{self.key}.max_new_tokens" if self.key else run_key


def training_settings(config: RunConfig) -> list[PartSettings]:
    """Of each source of a mix, or else of the one dataset."""
    plain = PartSettings("", config.dataset, config.reward, config.eval, config.trainer.get("max_completion_length"))
    return [_source_settings(config, name, source) for name, source in sources_of(config).items()] or [plain]


def set_settings(config: RunConfig, name: str) -> PartSettings:
    given = config.eval.sets[name]
    rewards = {reward: _reward_of_set(config, name, reward) for reward in given.rewards or config.reward}
    sampling = given.model_dump(include={"samples", "temperature", "max_new_tokens"}, exclude_none=True)
    if given.temperature is not None:
        sampling |= UNFILTERED
    evaluation, has_own_rewards = config.eval.model_copy(update=sampling), given.rewards or given.reward
    dataset = _dataset_of(config, given)
    return PartSettings(f"eval.sets.{name}", dataset, rewards, evaluation, follows_preference=not has_own_rewards)


def _source_settings(config: RunConfig, name: str, given: SourceConfig) -> PartSettings:
    return PartSettings(
        key=f"dataset.sources.{name}",
        dataset=_dataset_of(config, given),
        reward={name: reward for name, reward in config.reward.items() if name in (given.rewards or config.reward)},
        eval=config.eval.model_copy(update={"max_new_tokens": given.max_new_tokens or config.eval.max_new_tokens}),
        training_limit=given.max_new_tokens or config.trainer.get("max_completion_length"),
    )


def _dataset_of(config: RunConfig, part: PartConfig) -> DatasetConfig:
    return part.data.with_rules(config.dataset.rules)


def _reward_of_set(config: RunConfig, name: str, reward: str) -> RewardConfig:
    """With settings of the set's own it is another reward, to which the run's measured scale doesn't apply."""
    if not (own := config.eval.sets[name].reward.get(reward)):
        return config.reward[reward]
    run = config.reward[reward].model_dump() if reward in config.reward and "_target_" not in own else {}
    where = f"eval.sets.{name}.reward.{reward}"
    if own.get("normalize") == "measured":
        raise UserError(f"{where}.normalize=measured is for training. Give its .mean and .std instead.")
    if run and (run["at_least"], run["at_most"]) != (None, None) and own.get("weight"):
        run |= {"at_least": None, "at_most": None}  # here it is the score
    unscaled = {"normalize": None} if run.get("normalize") == "measured" else {}
    return checked(parse(RewardConfig, run | unscaled | own, where), where)


def sources_of(config: RunConfig) -> dict[str, SourceConfig]:
    given = config.dataset.arguments.get("sources", {}) if config.dataset.target == MIX else {}
    return {name: SourceConfig.model_validate(source) for name, source in given.items()}


@contextmanager
def working_on(part_key: str) -> Iterator[None]:
    """Inside, `data_key` gives this part's key, and an error says which part it is about."""
    token = _current_part.set(part_key)
    try:
        yield
    except UserError as error:
        error.args = (about_part(part_key, str(error)),)
        raise
    finally:
        _current_part.reset(token)


def data_key() -> str:
    """For a message that names a setting of the dataset which is being read, as in f"Set {data_key()}.path"."""
    return _current_part.get() or "dataset"


def about_part(part_key: str, text: str) -> str:
    return text if text.startswith(part_key) else f"{part_key}: {text}"


def refuse_parts(config: RunConfig, algorithm: str) -> None:
    takers = "algo=grpo, rloo, ppo, distill and eval"
    if config.dataset.target == MIX:
        raise UserError(f"dataset=mix is for {takers}, and not for {algorithm}. Choose one dataset.")
    if config.eval.sets:
        raise UserError(f"eval.sets is for {takers}, and not for {algorithm}. Set eval.sets=null, and evaluate later.")


def with_parts_checked(config: RunConfig) -> RunConfig:
    """With their defaults written out."""
    sets = {name: _checked_set(config, name) for name in config.eval.sets}
    config = with_value(config, "eval.sets", sets)
    if config.dataset.target != MIX:
        return config
    _check_mix(config, sources := sources_of(config))
    written = {
        name: _checked(each, f"dataset.sources.{name}").model_dump(mode="json") for name, each in sources.items()
    }
    return with_value(config, "dataset.sources", written)


def _checked_set(config: RunConfig, name: str) -> EvalSetConfig:
    part, where = config.eval.sets[name], f"eval.sets.{name}"
    for reward in part.reward.keys() - set(part.rewards or config.reward):
        raise UserError(f"{where}.reward.{reward} is not among that set's rewards. List it in {where}.rewards.")
    rewards = set_settings(config, name).reward
    if rewards and not any(reward.weight for reward in rewards.values()):
        raise UserError(f"Every reward of {where} has weight 0. Set {where}.reward.{next(iter(rewards))}.weight=1.")
    whole = {n: rewards[n].model_dump(mode="json") for n, own in part.reward.items() if "_target_" in own}
    return _checked(part, where).model_copy(update={"reward": part.reward | whole})


def _checked(part: PartT, where: str) -> PartT:
    if part.target == MIX:
        raise UserError(f"{where} can't be a mix itself. Name each of its datasets.")
    check_part_limits(part, where)
    return type(part).model_validate(part.model_dump() | checked(part.data, where, part).model_dump())


def _check_mix(config: RunConfig, sources: Mapping[str, SourceConfig]) -> None:
    if not sources:
        raise UserError("dataset=mix needs sources, such as dataset.sources.math.dataset=gsm8k. See docs/data.md.")
    bare = DatasetConfig(_target_=MIX).with_rules(config.dataset.rules)
    for name in DatasetConfig.model_fields:
        if getattr(config.dataset, name) != getattr(bare, name):
            raise UserError(f"dataset.{name} belongs to each source of a mix. Set dataset.sources.NAME.{name}.")
    if bool(config.dataset.arguments["path"]) != bool(config.dataset.arguments["by"]):
        raise UserError("A mix is routed by a file's column. Set both dataset.path and dataset.by, or neither.")
    for name, source in sources.items():
        _check_source(config, source, f"dataset.sources.{name}")
    used = {reward for source in sources.values() for reward in source.rewards or config.reward}
    if unused := [reward for reward in config.reward if reward not in used]:
        listed = ",".join(reward for reward in config.reward if reward in used)
        raise UserError(f"No source lists reward.{unused[0]}. Add it to one, or set 'reward=[{listed}]'.")
    if len({source.share is None for source in sources.values()}) > 1:
        raise UserError(
            "share=null goes by the number of rows. Set dataset.sources.NAME.share so for all, or for none."
        )


def _check_source(config: RunConfig, source: SourceConfig, where: str) -> None:
    for reward in (reward for reward in source.rewards or () if reward not in config.reward):
        raise UserError(
            f"{where}.rewards has {reward}, which is not one of the run's ({', '.join(config.reward)})."
            f"{did_you_mean(reward, config.reward)} List every source's, as in 'reward=[{reward},...]'."
        )
    if config.reward and not any(config.reward[reward].weight for reward in source.rewards or config.reward):
        raise UserError(f"Every reward of {where} has weight 0. Give it another, or make it one of eval.sets.")
    if source.values and not config.dataset.arguments["by"]:
        raise UserError(f"{where}.values picks rows by a column. Name that with dataset.by, or remove them.")
