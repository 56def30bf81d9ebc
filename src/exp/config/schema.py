"""Every setting of a run, with its type, its default, and its roles (see `exp.config.roles`)."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictBool,
)

from exp.config.roles import ALGO_ROLES, TRAINER_ROLES, Role, argument_roles, declared_roles, fields_with
from exp.config.rules import RULES, Rules
from exp.config.run_paths import FINAL_MODEL, owning_run

FORMAT_VERSION = 2
SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")  # of both `eval` and `trainer`
INTERNAL = ("format_version", "origins", "reward_is_open")  # fields of a run that are not settings
TOOLS = "exp.environments.tools.Tools"
AGENT = "exp.environments.agents.program.Agent"
ACCURACY = "exp.rewards.verifiable.Accuracy"
JUDGE = "exp.rewards.judge.Judge"


def _anchor_if_local(name: str) -> str:
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if path.name == FINAL_MODEL and owning_run(path) == path.parent:  # of a run that has yet to finish
        return str(path.resolve())
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or path.exists():
        raise ValueError("no such folder; give a model's folder or a hub id such as owner/name")
    return name


def _anchor_existing(path: Path) -> Path:
    path = path.expanduser().resolve()
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    return path


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("should be one line of text")
    return text


def seconds_of(time: str) -> int:
    """In sbatch's forms: minutes, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)
    if not match:
        raise ValueError("should be minutes, HH:MM:SS or D-HH:MM:SS")
    days, parts = match[1], [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _time_limit(time: str) -> str:
    if seconds_of(time) < 60:
        raise ValueError("should be a minute or more")
    return time


def _count_or_share(size: float) -> float:
    if not (0 < size < 1 or (size >= 2 and size == int(size))):
        raise ValueError("should be a count of 2 or more, or a share between 0 and 1")
    return size if size < 1 else int(size)


def _part_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError("a name may have only letters, digits, _ and -")
    return name


PartName = Annotated[str, AfterValidator(_part_name)]  # it becomes part of keys, metrics and paths
OneLine = Annotated[str, AfterValidator(_one_line)]
# Local paths become absolute, so that a saved config means the same from any working directory.
HubIdOrFolder = Annotated[str, Field(min_length=1), AfterValidator(_anchor_if_local)]
ExistingPath = Annotated[Path, AfterValidator(_anchor_existing)]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
DType = Literal["auto", "float32", "bfloat16", "float16"]
ColumnRole = Literal[
    "prompt",
    "completion",
    "chosen",
    "rejected",
    "messages",
    "answer",
    "choices",
    "instruction",
    "input",
    "system",
    "tools",
    "tool_calls",
    "label",
    "weight",
]
SpecialToken = Literal["bos_token", "eos_token", "pad_token", "unk_token"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class Component(Section):
    """Names a callable in `_target_`. Keys that the section doesn't declare are that callable's arguments."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    target: str = Field(alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Lora(Section):
    r: PositiveInt = 16
    alpha: PositiveInt = 32
    targets: str | list[str] = "all-linear"
    dropout: float = Field(0.0, ge=0, lt=1)
    tokens: list[str] = []  # whose rows of the embeddings and the output layer are trained too
    end_token: bool = True  # so is the token that ends given replies, if the model doesn't stop at it yet
    experts: bool = True  # `all-linear` takes in the experts of every mixture, and not only those that peft knows


class ModelConfig(Section):
    path: Annotated[HubIdOrFolder, Role.WEIGHTS]
    revision: Annotated[str | None, Role.WEIGHTS] = None
    dtype: Annotated[DType, Role.WEIGHTS] = "auto"
    attention: str = "auto"
    lora: Annotated[Lora | None, Role.WEIGHTS] = Lora()
    quantization: Annotated[Literal["4bit", "8bit"] | None, Role.WEIGHTS] = None
    gradient_checkpointing: bool = False
    tokenizer: Annotated[HubIdOrFolder | None, Role.WEIGHTS] = None
    special_tokens: Annotated[dict[SpecialToken, str], Role.WEIGHTS] = {}
    model_class: Annotated[str | None, Role.WEIGHTS] = None
    trust_remote_code: bool = False
    kwargs: Annotated[dict[str, Any], Role.WEIGHTS] = {}


class DatasetConfig(Component):
    size: PositiveInt | None = None
    eval_size: Annotated[int | float, AfterValidator(_count_or_share)] | None = None
    eval_stride: PositiveInt | None = None
    seed: Seed = 0
    columns: dict[ColumnRole, str] = {}
    ignore_columns: list[str] | None = None
    prompt_template: str | None = None  # Jinja over a row's columns
    completion_template: str | None = None
    answer_form: Literal["letter", "text", "from_0", "from_1", "decimal_point", "decimal_comma"] | None = None
    skip_bad_rows: bool = False
    format: Literal["auto", "chat", "text"] = "auto"
    template: AbsolutePath | None = None
    system_prompt: str | None = None
    system_role: Literal["system", "developer", "user"] = "system"
    min_prompt_tokens: PositiveInt | None = None
    max_prompt_tokens: PositiveInt | None = None
    eval_max_prompt_tokens: PositiveInt | None = None
    read_as_version: Literal[1, 2] | None = None  # the earlier release that began this run

    @property
    def rules(self) -> Rules:
        return RULES[self.read_as_version]

    def with_rules(self, rules: Rules) -> Self:
        return self.model_copy(update={"read_as_version": rules.release})

    @property
    def bounds_length(self) -> bool:
        return bool(self.min_prompt_tokens or self.max_prompt_tokens or self.eval_max_prompt_tokens)


class PartConfig(DatasetConfig):
    """A dataset among several, with its own rewards and limit on replies."""

    dataset: str | None = None  # the choice whose settings it has
    rewards: Annotated[list[str], Field(min_length=1)] | None = None  # by default all of the run's
    max_new_tokens: PositiveInt | None = Field(
        None, validation_alias=AliasChoices("max_new_tokens", "max_completion_length")
    )

    @property
    def data(self) -> DatasetConfig:
        own = type(self).model_fields.keys() - DatasetConfig.model_fields.keys()
        return DatasetConfig.model_validate(self.model_dump(exclude=own))


class SourceConfig(PartConfig):
    share: PositiveFloat | None = 1.0  # None goes by the number of rows
    values: list[str] | None = None  # of the column that routes a shared file; by default the source's name


class EvalSetConfig(PartConfig):
    reward: dict[str, dict[str, Any]] = {}  # settings of its rewards that hold for this set alone
    samples: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None


class Normalization(Section):
    mean: float = 0.0
    std: PositiveFloat = 1.0


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError("should be the lowest score and then the highest, as in [0,1]")
    return ends


ScoreRange = Annotated[tuple[float, float], AfterValidator(_rising)]


class RewardConfig(Component):
    weight: Annotated[float, Role.KEEPS_SCORES] = 1.0
    normalize: Normalization | Literal["measured"] | None = None
    at_least: Annotated[float | None, Role.KEEPS_SCORES] = None  # bounds on its mean, in place of a weight
    at_most: Annotated[float | None, Role.KEEPS_SCORES] = None
    # These two describe its scores, and None leaves them to the reward: the ends before normalization, and whether it
    # looks only at form.
    range: Annotated[ScoreRange | None, Role.KEEPS_SCORES | Role.RESUMABLE] = None
    shapes: Annotated[bool | None, Role.KEEPS_SCORES | Role.RESUMABLE] = None
    # That the function may be given one group at a time, on so many threads at once.
    concurrency: Annotated[Annotated[int, Field(ge=1, le=10_000)] | None, Role.KEEPS_SCORES | Role.INCIDENTAL] = None


DECLARING_KEYS = fields_with(RewardConfig, Role.KEEPS_SCORES | Role.RESUMABLE)


class BoundsConfig(Section):
    """How the bounds' multipliers are learnt. See `exp.training.experience.bounds`."""

    rate: PositiveFloat = 0.1
    damping: float = Field(3.0, ge=0)
    max_multiplier: PositiveFloat = 10.0


class EnvConfig(Component):
    max_turns: PositiveInt = 8
    max_episodes: PositiveInt | None = None
    threads: PositiveInt = 1


class EvalConfig(Section):
    every: Annotated[PositiveInt | None, Role.INCIDENTAL] = None
    samples: Annotated[PositiveInt, Role.EVALUATION] = 4
    temperature: Annotated[float, Role.EVALUATION] = Field(1.0, ge=0)
    top_k: Annotated[NonNegativeInt, Role.EVALUATION] = 0
    top_p: Annotated[float, Role.EVALUATION] = Field(1.0, gt=0, le=1)
    min_p: Annotated[Annotated[float, Field(ge=0, le=1)] | None, Role.EVALUATION] = None
    repetition_penalty: Annotated[PositiveFloat, Role.EVALUATION] = 1.0
    max_new_tokens: Annotated[PositiveInt | None, Role.EVALUATION] = None
    seed: Annotated[Seed, Role.EVALUATION] = 0
    grid: Annotated[int, Field(ge=2)] | Annotated[list[float | list[float]], Field(min_length=1)] | None = None
    # A reward or a named set, which picks the best step. None is the trained reward.
    measure: Annotated[str | None, Role.EVALUATION] = None
    patience: Annotated[PositiveInt | None, Role.LENGTH] = None
    sets: Annotated[dict[PartName, EvalSetConfig], BeforeValidator(lambda sets: sets or {}), Role.EVALUATION] = {}


class ExportConfig(Section):
    weights: Literal["last", "best"] = "last"
    merge: Annotated[bool, Role.POOLED] = False
    merge_dtype: Annotated[Literal["auto", "float32"], Role.POOLED] = "auto"
    hub_id: Annotated[str | None, Role.POOLED] = None
    private: Annotated[bool, Role.POOLED] = True


class TrackerConfig(Section):
    name: Literal["wandb", "mlflow", "trackio"] | None = None
    project: Annotated[OneLine, Field(min_length=1)] = "exp"
    url: OneLine | None = None
    offline: bool = False


class SearchConfig(Section):
    name: Literal["halving"] | None = None
    factor: float = Field(3.0, gt=1)


class CheckpointConfig(Section):
    minutes: PositiveFloat | None = 30
    keep_best: bool = True


class TimeoutConfig(Section):
    """In seconds. None sets no limit."""

    reward: PositiveFloat | None = None
    tool: PositiveFloat | None = None
    env: PositiveFloat | None = None
    warn: Annotated[float, Field(ge=1)] | None = 600
    stall: Annotated[float, Field(ge=1)] | Literal["auto"] | None = "auto"
    stall_requeues: NonNegativeInt = 2  # a count


class DeepSpeedConfig(Section):
    stage: Literal[0, 1, 2, 3, "auto"] = 0  # a run is saved with a number
    zero_optimization: dict[str, Any] = {}
    other: dict[str, Any] = {}  # DeepSpeed's other top-level keys
    path: ExistingPath | None = None  # a JSON file, which is read into the three above before the run is saved

    @property
    def is_on(self) -> bool:
        return self.stage != 0

    @property
    def has_own_settings(self) -> bool:
        return bool(self.other) or any(value != "auto" for value in self.zero_optimization.values())

    def shards(self, what: Literal["optimizer", "gradients", "weights"]) -> bool:
        return self.stage == "auto" or self.stage >= {"optimizer": 1, "gradients": 2, "weights": 3}[what]

    def offloads(self, what: Literal["optimizer", "param"]) -> bool:
        return (self.zero_optimization.get(f"offload_{what}") or {}).get("device", "none") != "none"


class HardwareConfig(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    gpu: Annotated[OneLine | None, Role.INCIDENTAL] = None
    nodes: Annotated[PositiveInt, Role.OPTIMIZER] = 1
    processes: Annotated[PositiveInt | None, Role.OPTIMIZER] = None
    samplers: Annotated[NonNegativeInt, Role.OPTIMIZER] = 0  # of all nodes' processes, the last so many
    threads: Annotated[PositiveInt | None, Role.INCIDENTAL] = None
    bf16: bool | None = None
    onednn: Annotated[bool | None, Role.POOLED] = None
    cpus: Annotated[PositiveInt | None, Role.INCIDENTAL] = None  # of one node
    memory_gb: Annotated[PositiveFloat | None, Role.INCIDENTAL] = None  # of one node
    gpu_memory_gb: Annotated[PositiveFloat | None, Role.INCIDENTAL] = None
    deepspeed: Annotated[DeepSpeedConfig, Role.OPTIMIZER] = DeepSpeedConfig()

    @property
    def devices(self) -> int:
        """Those that train and those that sample. On a CPU, each process counts as one."""
        return self.nodes * (self.processes or 1)

    @property
    def world_size(self) -> int:
        """The devices that train."""
        return self.devices - self.samplers

    @property
    def fewest_processes(self) -> int:
        """On each node, so that one is left to train."""
        return self.samplers // self.nodes + 1

    def describe(self, kind: str) -> str:
        nodes, stage = f"{self.nodes} nodes x " if self.nodes > 1 else "", self.deepspeed.stage
        parallelism = f", DeepSpeed ZeRO-{stage}" if stage else ", data parallel" if self.world_size > 1 else ""
        offload = " with offloading" if self.deepspeed.offloads("optimizer") or self.deepspeed.offloads("param") else ""
        roles = f", {self.samplers} for sampling and {self.world_size} for training" if self.samplers else ""
        return f"{nodes}{self.processes} x {kind}{roles}{parallelism}{offload}"


class LauncherConfig(Section):
    name: Literal["local", "slurm"] = "local"
    partition: OneLine | None = None
    account: OneLine | None = None
    qos: OneLine | None = None
    constraint: OneLine | None = None
    time: Annotated[str, AfterValidator(_time_limit)] = "4:00:00"
    options: dict[str, StrictBool | OneLine] = {}
    setup: list[str] = []
    wrapper: list[str] = []
    python: str | None = None
    grace_seconds: Annotated[int, Field(gt=0, lt=2**16)] | None = None
    max_requeues: NonNegativeInt = 20
    parallelism: PositiveInt = 16
    after: AbsolutePath | None = None
    offline: bool = False
    try_rewards: bool = True
    wait: bool = False


class RunConfig(Section):
    format_version: Annotated[Literal[2], Role.BOOKKEEPING] = 2
    scale: Literal["auto", "quick", "full"] = "auto"
    seed: Seed = 0
    name: Annotated[Annotated[str, Field(pattern=r"^[^/\\]+$")] | None, Role.BOOKKEEPING] = None
    output_root: Annotated[Path, Role.BOOKKEEPING] = Path("outputs")
    run_dir: Annotated[Path | None, Role.BOOKKEEPING | Role.PER_ATTEMPT] = None
    dry_run: Annotated[bool, Role.BOOKKEEPING | Role.PER_ATTEMPT] = False
    accept_changes: Annotated[bool, Role.PER_ATTEMPT] = Field(False, exclude=True)
    branch_from: Annotated[Path | None, Role.PER_ATTEMPT] = Field(None, exclude=True)  # run.json keeps the trunk
    origins: dict[str, str] = Field({}, exclude=True)  # why settings that were left open have their values
    reward_is_open: bool = Field(False, exclude=True)  # whether the data may bring rewards, since none were chosen
    model: ModelConfig
    dataset: Annotated[DatasetConfig, Role.DATA_ORDER]
    reward: Annotated[dict[str, RewardConfig], Role.EVALUATION]
    preference: Annotated[float | list[float] | None, Role.EVALUATION] = None
    bounds: BoundsConfig = BoundsConfig()
    env: Annotated[EnvConfig | None, BeforeValidator(lambda section: section or None), Role.EVALUATION] = None
    algo: Annotated[Component, ALGO_ROLES]
    trainer: Annotated[dict[str, Any], TRAINER_ROLES] = {}
    eval: EvalConfig = EvalConfig()
    checkpoint: Annotated[CheckpointConfig, Role.INCIDENTAL] = CheckpointConfig()
    timeout: Annotated[TimeoutConfig, Role.INCIDENTAL] = TimeoutConfig()
    export: Annotated[ExportConfig, Role.RESUMABLE | Role.EXTENDS] = ExportConfig()
    hardware: HardwareConfig = HardwareConfig()
    launcher: Annotated[LauncherConfig, Role.BOOKKEEPING] = LauncherConfig()
    tracker: Annotated[TrackerConfig, Role.BOOKKEEPING] = TrackerConfig()
    search: Annotated[SearchConfig, Role.PER_ATTEMPT] = Field(SearchConfig(), exclude=True)  # the sweep's


def roles_of(key: str, settings: Mapping[str, Any] | None = None) -> Role:
    """Of a run's dotted key. Its flattened `settings` add the roles that depend on a `_target_`."""
    return declared_roles(RunConfig, key) | argument_roles(key, settings or {})
