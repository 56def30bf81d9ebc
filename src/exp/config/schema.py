"""Every setting of a run, with its type, its default, its description, and its roles (see `exp.config.roles`).

`make reference` copies the docstrings here into docs/reference.md, so they are written for the user.
"""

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
    """The adapter's rank."""
    alpha: PositiveInt = 32
    """The adapter's output is scaled by `alpha / r`."""
    targets: str | list[str] = "all-linear"
    """The layers that get an adapter: a list of names such as `[q_proj,v_proj]`, or a regular expression. `all-linear`
    leaves out the embeddings and the output layer. The embeddings may be named. The output layer may not, because the
    loss reads its matrix directly. The run's plan says which layers were reached.
    """
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input. On-policy training turns this and all other dropout off."""
    tokens: list[str] = []
    """Tokens whose rows of the embeddings and the output layer are trained too. The embeddings must then not be among
    `targets`.
    """
    end_token: bool = True
    """In SFT, DPO and Rewards-in-Context, also train the rows of the token that ends a reply, if the model doesn't yet
    list it as a stop token. Without this, LoRA often can't teach a base model to stop.
    """
    experts: bool = True
    """Let `all-linear` give every expert of a mixture an adapter. With `false`, only the families that peft knows get
    them. peft copies the experts' weights in every pass, so such an adapter takes much memory without
    `model.gradient_checkpointing`, and gets no dropout.
    """


class ModelConfig(Section):
    """The policy: the model that is trained or evaluated. It may be any causal language model that
    transformers loads.
    """

    path: Annotated[HubIdOrFolder, Role.WEIGHTS]
    """A hub id, or the folder of a model, a LoRA adapter, a run or a checkpoint. An adapter is merged into its base,
    and training and the KL reference start from there. A run also passes on its chat template and system prompt, and
    with no `dataset=` its data and rewards.
    """
    revision: Annotated[str | None, Role.WEIGHTS] = None
    """A commit, tag or branch on the hub. `null` takes the latest. A resumed run stays at the commit that it began
    with.
    """
    dtype: Annotated[DType, Role.WEIGHTS] = "auto"
    """The number format of the computation. On a GPU, `auto` is bfloat16. On one without it, such as a V100, it is
    float16, or float32 for a model released in bfloat16, whose activations could overflow. On a CPU, `auto` is float32,
    or bfloat16 if the CPU has it and the model was released in it and is neither an adapter nor quantized. Full
    fine-tuning always keeps a float32 copy of the weights, because small updates vanish in 16 bits.
    """
    attention: str = "auto"
    """transformers' attention kernel, such as `sdpa` or `eager`, for the work that is not on the fast path. `auto`
    takes FlashAttention 2 where it is installed and usable.
    """
    lora: Annotated[Lora | None, Role.WEIGHTS] = Lora()
    """Train a LoRA adapter. `model.lora=null` trains all weights, at a lower default learning rate."""
    quantization: Annotated[Literal["4bit", "8bit"] | None, Role.WEIGHTS] = None
    """Load the frozen weights in 4 or 8 bits. It needs LoRA and the `quantization` extra. It doesn't work with ZeRO-3,
    with a model released in FP8 or MXFP4, or for training from an adapter as `model.path`.
    """
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, which takes less memory and more time."""
    tokenizer: Annotated[HubIdOrFolder | None, Role.WEIGHTS] = None
    """The hub id or folder of a tokenizer to use in place of the model's own."""
    special_tokens: Annotated[dict[SpecialToken, str], Role.WEIGHTS] = {}
    """Replace a special token, as in `model.special_tokens.eos_token=...`. It must be in the vocabulary. No pad token
    is needed.
    """
    model_class: Annotated[str | None, Role.WEIGHTS] = None
    """The import path of a class with `from_pretrained`, to load the model with."""
    trust_remote_code: bool = False
    """Let the model's repository run its own code."""
    kwargs: Annotated[dict[str, Any], Role.WEIGHTS] = {}
    """Further arguments for `from_pretrained`."""


class DatasetConfig(Component):
    """The prompts, demonstrations or preference pairs.

    A choice may have `brings` in its file: the `rewards` and the `env` that a run gets if it names none, the sampling
    of its `eval`, and settings that apply only when it is an evaluation `set`. Data is checked and tokenized once, and
    cached in `exp/` under `HF_DATASETS_CACHE`. You can delete that folder when nothing is running.
    """

    size: PositiveInt | None = None
    """Train on at most this many rows. A dataset that is generated makes this many, up to 10,000,000."""
    eval_size: Annotated[int | float, AfterValidator(_count_or_share)] | None = None
    """How many prompts to hold out: a count, or a share such as 0.1. `null` takes all of a separate evaluation file or
    split, and otherwise a fifth of the prompts, up to 64. A dataset that is generated makes up to 10,000,000.
    """
    eval_stride: PositiveInt | None = None
    """Evaluate on only every k-th held-out row."""
    seed: Seed = 0
    """Decides which prompts are held out. Prompts are ordered by a hash of their text and this seed, so the split is
    the same for every `seed` and `dataset.size`. A training prompt is dropped if it equals a held-out one apart from
    case, white space and Unicode form. Paraphrases are not found.
    """
    columns: dict[ColumnRole, str] = {}
    """Say which column has which role, as in `dataset.columns.prompt=question`. A dotted path reaches inside a column,
    as in `dataset.columns.answer=reward_model.ground_truth`. An `input` is appended to the prompt.
    """
    ignore_columns: list[str] | None = None
    """Columns to keep out of the prompt, such as `context`, or whose special meaning to turn off, such as `tools` or
    `label`. Rewards still get them.
    """
    prompt_template: str | None = None
    r"""The user's whole message, in Jinja over the row's columns, such as `{{ title }}: {{ text }}`. Write `row['star
    rating']` for a name with spaces, `label | int` to compute with a CSV's cell, and on the command line `\n` for a
    line break. Multiple-choice rows also give `lettered_choices` and `right_letter`. A name that the row lacks is an
    error. The template is not saved with the model, so prompt that with the finished text.
    """
    completion_template: str | None = None
    """The reply that SFT learns, written like `prompt_template`."""
    answer_form: Literal["letter", "text", "from_0", "from_1", "decimal_point", "decimal_comma"] | None = None
    """How to read the answers, where the file leaves it open. For multiple choice: as a `letter`, as the option's
    `text`, or as an index counted `from_0` or `from_1`. For numbers in a CSV, such as 1.500: with a `decimal_point`,
    with a `decimal_comma`, or as `text`, which keeps them as typed. `null` takes the reading that fits the most rows.
    """
    skip_bad_rows: bool = False
    """Leave out and count the rows that can't be read or scored. Otherwise the first one stops the run, with its line
    number. A fault that hides where the next row starts, such as an unclosed quote, always stops it.
    """
    format: Literal["auto", "chat", "text"] = "auto"
    """`chat` puts prompts through the model's chat template, and `text` gives them as written. `auto` uses the template
    if there is one.
    """
    template: AbsolutePath | None = None
    """A Jinja file to use as the chat template. One that reads `messages` is in Hugging Face's form, and is saved with
    the model. Any other is in EasyDistill's form, and gets `message.content`, `message.output`, `system_prompt`,
    `add_generation_prompt` and `add_output`. The special token that a template writes after a reply ends the model's
    turn.
    """
    system_prompt: str | None = None
    """Goes before every prompt, and before a row's own system message. Rewards don't see it. The names `DeepSeekZero`,
    `default`, `simple`, `direct` and `chain_of_draft` stand for reasoning-gym's prompts. The first of them asks for
    `<think>` and `<answer>` tags.
    """
    system_role: Literal["system", "developer", "user"] = "system"
    """The role of the system prompt's message: `system` or `developer`. With `user`, it joins the first
    user message.
    """
    min_prompt_tokens: PositiveInt | None = None
    """Leave out prompts that are shorter."""
    max_prompt_tokens: PositiveInt | None = None
    """Leave out prompts that are longer, as the policy or any reward model reads them. Without this, a prompt that
    overflows the policy's context is an error.
    """
    eval_max_prompt_tokens: PositiveInt | None = None
    """The maximum for held-out prompts. `null` takes `max_prompt_tokens`."""
    read_as_version: Literal[1, 2] | None = None
    """Set by `exp` on a run that an earlier release began, which then goes on reading its data as it did."""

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

    dataset: str | None = None
    """The choice of dataset, such as `gsm8k` or `file`. `null` takes the entry's name. That choice's keys, and those of
    every dataset, go beside this one.
    """
    rewards: Annotated[list[str], Field(min_length=1)] | None = None
    """The rewards that score it. No other reward is called on its rows. By default a source gets all of the run's
    rewards, or with no `reward=` the one that its data brings. A set gets the one that its data brings, or else the
    run's, and may name any choice of reward.
    """
    max_new_tokens: PositiveInt | None = Field(
        None, validation_alias=AliasChoices("max_new_tokens", "max_completion_length")
    )
    """Its own limit on a reply's tokens."""

    @property
    def data(self) -> DatasetConfig:
        own = type(self).model_fields.keys() - DatasetConfig.model_fields.keys()
        return DatasetConfig.model_validate(self.model_dump(exclude=own))


class SourceConfig(PartConfig):
    share: PositiveFloat | None = 1.0
    """Its share of the training prompts, relative to the other sources'. With `null` for all, shares follow the numbers
    of rows.
    """
    values: list[str] | None = None
    """With `dataset.by`, the values of that column that belong to this source. `null` takes the source's name. A row
    that no source takes is an error.
    """


class EvalSetConfig(PartConfig):
    reward: dict[str, dict[str, Any]] = {}
    """Settings of its rewards for this set alone, as in `eval.sets.mine.reward.accuracy.extract=boxed`."""
    samples: PositiveInt | None = None
    """Replies to each prompt. `null` takes the benchmark's own, or else `eval.samples`."""
    temperature: Annotated[float, Field(ge=0)] | None = None
    """The temperature of its replies. `null` takes the benchmark's own, or else `eval.temperature`."""


class Normalization(Section):
    mean: float = 0.0
    """Subtracted from each score."""
    std: PositiveFloat = 1.0
    """What each score is then divided by."""


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError("should be the lowest score and then the highest, as in [0,1]")
    return ends


ScoreRange = Annotated[tuple[float, float], AfterValidator(_rising)]


class RewardConfig(Component):
    """A run trains on the weighted sum of its rewards. Choose one, or several with `'reward=[accuracy,format]'`.

    Each reward's keys are under its name, as in `reward.format.weight=0.2`. A reward sees the reply as the model wrote
    it, with its reasoning and special tokens, less the token or stop string that ended it.
    """

    weight: Annotated[float, Role.KEEPS_SCORES] = 1.0
    """Its weight in the sum. With 0 it is only logged and evaluated. With a negative weight, less is better."""
    normalize: Normalization | Literal["measured"] | None = None
    """Standardize its scores before the weight applies. Give a mean and a standard deviation, or `measured` to take
    those of the starting policy's replies to 64 training prompts. Everything that is logged is on the new scale.
    """
    at_least: Annotated[float | None, Role.KEEPS_SCORES] = None
    """Keep its mean, after any normalization, at or above this. The run then learns the reward's weight (see `bounds`),
    and leaves it out of the logged total. The mean tends to settle at the bound, so set it beyond what you need.
    """
    at_most: Annotated[float | None, Role.KEEPS_SCORES] = None
    """Keep its mean at or below this, in the same way. A reward may have both bounds."""
    range: Annotated[ScoreRange | None, Role.KEEPS_SCORES | Role.RESUMABLE] = None
    """Its lowest and highest score before normalization, such as `[0,1]`. That makes its confidence intervals reliable
    on few prompts. A score outside it stops the run. `null` takes what the reward itself declares.
    """
    shapes: Annotated[bool | None, Role.KEEPS_SCORES | Role.RESUMABLE] = None
    """Declares that it looks only at a reply's form, and leaves the task to other rewards. `exp audit` then doesn't
    fault it for that, and dynamic sampling ignores it. `null` takes what the reward itself declares.
    """
    concurrency: Annotated[Annotated[int, Field(ge=1, le=10_000)] | None, Role.KEEPS_SCORES | Role.INCIDENTAL] = None
    """Call your function on one group at a time, as soon as that is sampled, on up to this many threads. It must be
    thread-safe and score a group without seeing the others. It may not use `signal.alarm`, or change the working
    directory or torch's settings, and it needs a `random.Random` of its own for random numbers.
    """


DECLARING_KEYS = fields_with(RewardConfig, Role.KEEPS_SCORES | Role.RESUMABLE)


class BoundsConfig(Section):
    """How a run learns the weight of a reward that has `at_least` or `at_most`.

    The weight is a Lagrange multiplier. It starts at 0, and follows the bound's violation as a PI controller does
    (Stooke et al., 2020). A batch's violation is the distance of its mean from the bound, in standard deviations of
    that reward, clipped to 1. At a multiplier of 1, the bounded reward counts as much as the trained one, whatever
    their scales.
    """

    rate: PositiveFloat = 0.1
    """The weight of the sum of all violations so far. Lower it if a slowly learning policy overshoots."""
    damping: float = Field(3.0, ge=0)
    """The weight of the recent violation. With 0 this is plain dual ascent, which swings around the bound."""
    max_multiplier: PositiveFloat = 10.0
    """The multiplier's limit. After ten batches in a row there, the run warns that the bound may be out of reach, and
    goes on.
    """


class EnvConfig(Component):
    """What answers the model, for episodes of several turns.

    Only the tokens that the model wrote are in the loss. `trainer.max_completion_length` limits each reply, and
    `timeout.env` each call. A run stops if all episodes fail in an evaluation, or in three batches in a row.
    """

    max_turns: PositiveInt = 8
    """The most replies of the model in an episode. One that ends here, or at a full context, counts in
    `env/unfinished`.
    """
    max_episodes: PositiveInt | None = None
    """The most episodes that are open at once on each rank. `null` opens a whole batch, with at most 256 waiting in
    `async` calls, or 32 if the agent is a command. With 1, timing can't affect the results.
    """
    threads: PositiveInt = 1
    """How many calls of code that is not `async` run at once. Above 1, your code must be thread-safe, and timing
    decides which episodes are sampled together, which changes the rounding.
    """


class EvalConfig(Section):
    """How the policy is scored on the held-out prompts, before and after training. Evaluating doesn't change the
    training.
    """

    every: Annotated[PositiveInt | None, Role.INCIDENTAL] = None
    """Also evaluate every N steps, or with `null` never. `auto` is never on a CPU. On GPUs it is about a fifth of the
    run, unless evaluating would then take more than half as long as training.
    """
    samples: Annotated[PositiveInt, Role.EVALUATION] = 4
    """Replies to each prompt. `auto` takes up to 4, and fewer as the held-out set grows."""
    temperature: Annotated[float, Role.EVALUATION] = Field(1.0, ge=0)
    """With 0, evaluation is greedy and takes one reply to each prompt. For this and the next four keys, `auto` takes
    training's value or a benchmark's own. A sweep over training's value evaluates all its jobs without that value, so
    that they can be compared.
    """
    top_k: Annotated[NonNegativeInt, Role.EVALUATION] = 0
    """Sample from only the k likeliest tokens. 0 turns that off."""
    top_p: Annotated[float, Role.EVALUATION] = Field(1.0, gt=0, le=1)
    """Sample from only the likeliest tokens that make up this much probability."""
    min_p: Annotated[Annotated[float, Field(ge=0, le=1)] | None, Role.EVALUATION] = None
    """Leave out tokens whose probability is below this share of the likeliest one's."""
    repetition_penalty: Annotated[PositiveFloat, Role.EVALUATION] = 1.0
    """Above 1, tokens that have already appeared become less likely."""
    max_new_tokens: Annotated[PositiveInt | None, Role.EVALUATION] = None
    """The limit on a reply's tokens. `null` takes a benchmark's own, or else `trainer.max_completion_length`."""
    seed: Annotated[Seed, Role.EVALUATION] = 0
    """Seeds the sampling. Every evaluation uses the same seed, so that they differ by the policy and not by luck."""
    grid: Annotated[int, Field(ge=2)] | Annotated[list[float | list[float]], Field(min_length=1)] | None = None
    """The preferences at which `algo=soup` and `algo=ric` are evaluated: a list such as `[[1,0],[0.5,0.5]]`, or the
    number of points along each edge of the simplex. `null` takes 11 points for two rewards, and 5 for more.
    """
    measure: Annotated[str | None, Role.EVALUATION] = None
    """The name of the reward or evaluation set that picks the best checkpoint and ranks the jobs of a search. `null`
    takes the trained reward. More is better, unless the reward has a negative weight or only `at_most`. A step that
    misses a bound can't be the best.
    """
    patience: Annotated[PositiveInt | None, Role.LENGTH] = None
    """Stop after this many evaluations in a row that are clearly below the best, which means that the paired 95%
    interval of the difference lies below 0. It needs `eval.every`. The run then counts as finished, and `exp resume RUN
    eval.patience=null` trains on.
    """
    sets: Annotated[dict[PartName, EvalSetConfig], BeforeValidator(lambda sets: sets or {}), Role.EVALUATION] = {}
    """More held-out sets, by name, as in `eval.sets.math.dataset=math500`. A set uses its dataset's test split, or else
    all rows. Its prompts are removed from training. It gets your `dataset.system_prompt` unless it has its own. Sets
    work with GRPO, RLOO, PPO, distillation and `algo=eval`.
    """


class ExportConfig(Section):
    """What goes into `final_model/`. `exp resume RUN` with other values exports a finished run again."""

    weights: Literal["last", "best"] = "last"
    """Export the `last` step, or the `best` by `eval.measure`, which needs `eval.every`. The best of several
    evaluations is partly luck, so score that model on another set before you publish a figure.
    """
    merge: Annotated[bool, Role.POOLED] = False
    """Merge the LoRA adapter into its base, and save whole weights, which tools such as llama.cpp's converter need. It
    takes RAM for the whole model on rank 0.
    """
    merge_dtype: Annotated[Literal["auto", "float32"], Role.POOLED] = "auto"
    """The number format of merged weights. `auto` keeps that of training, but is float32 on a CPU with
    `model.dtype=auto`. Rounding to the nearest 16-bit value would lose most of a small update, so each weight is
    rounded up or down at random, which is right on average and adds a little noise. `float32` adds none, at twice the
    size.
    """
    hub_id: Annotated[str | None, Role.POOLED] = None
    """Push `final_model/` to this repository on the hub, as `user/name`. It needs an `HF_TOKEN` that may write there,
    which is checked at the start. A branch doesn't inherit it.
    """
    private: Annotated[bool, Role.POOLED] = True
    """Whether a repository that the push creates is private."""


class TrackerConfig(Section):
    """Where the config, the metrics and a few samples of each step go, besides TensorBoard. Each needs the extra of its
    name.

    A separate process sends them, so training never waits for the network. If sending fails, it tries again every 30
    seconds, and `exp track` sends what is still missing at the end. A resumed run stays one run there, and the jobs of
    a sweep form one group. No step is sent twice, so steps that a resume repeats keep their first values.
    """

    name: Literal["wandb", "mlflow", "trackio"] | None = None
    """Set by `tracker=`."""
    project: Annotated[OneLine, Field(min_length=1)] = "exp"
    """The project, which MLflow calls an experiment."""
    url: OneLine | None = None
    """The address of your own server. Without one, MLflow and Trackio keep a database in each run's folder, unless
    `MLFLOW_TRACKING_URI` or `TRACKIO_DIR` names a shared place.
    """
    offline: bool = False
    """For Weights & Biases: keep everything in the run's folder, to upload later with `wandb sync`."""


class SearchConfig(Section):
    """Whether a sweep (`-m`) stops its worst jobs early, by successive halving (Jamieson and Talwalkar, 2016).

    Jobs are ranked by `eval.measure`. Those that differ only in `seed` are one setting, and go on or stop together. A
    setting is out if one of its jobs diverges, and ranks last if it clearly misses a bound. Jobs are paused and resumed
    exactly, so a finalist is the model that a full sweep would have trained. Halving favours settings that start fast,
    so it may stop a low learning rate that would have won in the end.
    """

    name: Literal["halving"] | None = None
    """Set by `search=`."""
    factor: float = Field(3.0, gt=1)
    """Each round keeps one setting in this many, and trains it to this many times as many steps. The last round always
    compares two settings.
    """


class CheckpointConfig(Section):
    """When checkpoints are written, besides `trainer.save_steps`.

    A run also saves when it is told to stop, and before its last evaluation. If one sampled batch serves several steps,
    it saves only after the last of them.
    """

    minutes: PositiveFloat | None = 30
    """Save when the last checkpoint is this old. `null` turns that off."""
    keep_best: bool = True
    """With `eval.every`, also save and keep the evaluated step that is best by `eval.measure`."""


class TimeoutConfig(Section):
    """Time limits, in seconds. `null` sets none.

    `warn` and `stall` apply to time without progress, and not to the length of a step. A sampled token, a pass through
    a model, a reward's answer, a turn of an episode and reading or writing files all count as progress, on any rank.
    Your own code can report it by calling `exp.progress.made_progress()`.
    """

    reward: PositiveFloat | None = None
    """For one call of a reward. Past it the run fails, names the line that the reward was at, and can be resumed. The
    function is interrupted as by Ctrl-C, so a call into C that ignores signals, such as `os.system`, is stopped only
    when it returns.
    """
    tool: PositiveFloat | None = None
    """For one call of a tool. Past it the model reads an error, and the episode goes on."""
    env: PositiveFloat | None = None
    """For an environment's constructor, or one `reset`, `step` or `close`. Past it the episode fails. For `env=agent`
    it limits the time that the agent spends between its calls of the model, and is 300 unless set.
    """
    warn: Annotated[float, Field(ge=1)] | None = 600
    """After this long without progress, the run warns and shows each rank's stack, and `exp ls` shows it as
    `stalled`.
    """
    stall: Annotated[float, Field(ge=1)] | Literal["auto"] | None = "auto"
    """After this long without progress, the run is stopped without saving, and can be resumed from its last checkpoint.
    `auto` is two hours, or twice the longest of the other limits and `trainer.ddp_timeout` if that is more.
    """
    stall_requeues: NonNegativeInt = 2
    """A count: how many times in a row SLURM requeues a stalled job that reaches no new checkpoint. A hang is often one
    node's fault.
    """


class DeepSpeedConfig(Section):
    stage: Literal[0, 1, 2, 3, "auto"] = 0
    """The ZeRO stage: `0` for no DeepSpeed, `1`, `2` or `3`. `auto` takes the first of 0, 2 and 3 with which the run is
    estimated to need at most 70% of a device's memory, or else the one that needs least. With DeepSpeed settings of
    your own it is 3. The run saves the number, and keeps it when it is resumed or branched.
    """
    zero_optimization: dict[str, Any] = {}
    """Passed to DeepSpeed's section of that name. A value of `auto` follows the model's hidden size. Offloading keeps
    the optimizer that `trainer.optim` names, so no node needs a compiler.
    """
    other: dict[str, Any] = {}
    """DeepSpeed's other top-level keys."""
    path: ExistingPath | None = None
    """A DeepSpeed JSON file. The run keeps its contents, so a later edit changes nothing."""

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
    """The devices that a run uses, and under SLURM what it asks for."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cpu` or `cuda`. `auto` takes the GPUs if there are any."""
    gpu: Annotated[OneLine | None, Role.INCIDENTAL] = None
    """The card's name. SLURM is asked for `--gres=gpu:NAME:PROCESSES`, so use your cluster's name for it (`sinfo -o
    %G`), or `null` for any. A dry run estimates the hours by it.
    """
    nodes: Annotated[PositiveInt, Role.OPTIMIZER] = 1
    """The number of machines."""
    processes: Annotated[PositiveInt | None, Role.OPTIMIZER] = None
    """Processes on each node. `null` takes one for each visible GPU. On a CPU it takes one, plus
    `hardware.samplers`.
    """
    samplers: Annotated[NonNegativeInt, Role.OPTIMIZER] = 0
    """So many of all nodes' processes, the last ones, only sample, and the rest only train. Use it with `algo.lag`, or
    the two sides take turns. The batch and DeepSpeed's shards count only the trainers. The model must fit on one
    device, and a sampler's node needs RAM for up to three copies of the trained weights. Between nodes, traffic is
    neither encrypted nor authenticated.
    """
    threads: Annotated[PositiveInt | None, Role.INCIDENTAL] = None
    """CPU threads for each process. With `null`, the processes share the cores equally."""
    bf16: bool | None = None
    """Whether the devices have bfloat16, which `model.dtype=auto` goes by. `null` detects it, except for CPUs behind
    SLURM, which are taken to lack it. A resumed run keeps what it found.
    """
    onednn: Annotated[bool | None, Role.POOLED] = None
    """Whether a CPU's large float32 matrix products use oneDNN in place of MKL, which is slower on AMD. `null` turns it
    on for x86. Sampling's own copy of the weights uses oneDNN either way.
    """
    cpus: Annotated[PositiveInt | None, Role.INCIDENTAL] = None
    """CPU cores to ask SLURM for, on each node. `null` asks for `processes` times `threads`."""
    memory_gb: Annotated[PositiveFloat | None, Role.INCIDENTAL] = None
    """RAM to ask SLURM for, on each node. `null` takes the cluster's default. On a CPU, a dry run compares its estimate
    with this.
    """
    gpu_memory_gb: Annotated[PositiveFloat | None, Role.INCIDENTAL] = None
    """One GPU's memory, for the dry run's estimate and for choosing the ZeRO stage. SLURM's cards can't be seen in
    advance, so set it if yours differ from the preset's, as an A100 of 40 GB does.
    """
    deepspeed: Annotated[DeepSpeedConfig, Role.OPTIMIZER] = DeepSpeedConfig()
    """What is sharded among the devices. Choose it with `hardware/deepspeed=`, with a slash. Batch sizes, precision,
    gradient clipping, the optimizer and its schedule always come from the run. Reward models stay whole on every
    device.
    """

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
    """Whether the run starts on this machine or is submitted to SLURM. All keys but `name` are for SLURM.

    The nodes must share the run's folder, the data and the Python environment. An `SBATCH_*` variable applies only to
    options that the run doesn't set.
    """

    name: Literal["local", "slurm"] = "local"
    """Set by `launcher=`."""
    partition: OneLine | None = None
    """sbatch's `--partition`."""
    account: OneLine | None = None
    """sbatch's `--account`."""
    qos: OneLine | None = None
    """sbatch's `--qos`."""
    constraint: OneLine | None = None
    """sbatch's `--constraint`."""
    time: Annotated[str, AfterValidator(_time_limit)] = "4:00:00"
    """The time limit of each attempt: minutes, `HH:MM:SS` or `D-HH:MM:SS`. Before the limit, the job saves and requeues
    itself. In a YAML file, put the value in quotes.
    """
    options: dict[str, StrictBool | OneLine] = {}
    """Any other sbatch option, by its long name, as in `launcher.options.mail-type=END`. One that asks for GPUs, memory
    or CPUs, such as `gres` or `mem-per-gpu`, replaces what `hardware` asks for.
    """
    setup: list[str] = []
    """Shell lines that run first, as in `"launcher.setup=['module load cuda']"`. One that fails ends the job. No other
    value is read by a shell.
    """
    wrapper: list[str] = []
    """A command around each node's processes, as a list: `'launcher.wrapper=[apptainer,exec,--nv,image.sif]'`."""
    python: str | None = None
    """The interpreter inside the wrapper. `null` takes the one that submits."""
    grace_seconds: Annotated[int, Field(gt=0, lt=2**16)] | None = None
    """How long before the time limit the job starts to stop. Allow for one sampled batch and a save: a job that has not
    saved 15 seconds before the limit goes on from its last checkpoint. `null` takes 300, or a third of `time` if that
    is less.
    """
    max_requeues: NonNegativeInt = 20
    """The most times that the job requeues itself."""
    parallelism: PositiveInt = 16
    """How many jobs of a sweep run at once."""
    after: AbsolutePath | None = None
    """The folder of a run or sweep that must finish first. This job is cancelled if that one fails. `model.path`,
    `reward.rm.path`, `dataset.path`, `algo.teacher` and `algo.runs` may then name results that don't exist yet.
    """
    offline: bool = False
    """For nodes with no internet: refuse to submit unless everything is in the cache, and keep the job off the network.
    `exp fetch` fills the cache.
    """
    try_rewards: bool = True
    """Call each reward function on a sample before submitting. Turn it off for one that works only on a
    compute node.
    """
    wait: bool = False
    """Follow the job's log, and exit with its status. Ctrl-C stops following, and leaves the job running."""


class RunConfig(Section):
    format_version: Annotated[Literal[2], Role.BOOKKEEPING] = 2
    scale: Literal["auto", "quick", "full"] = "auto"
    """How the sizes that you leave unset are chosen. `auto` follows the data, the model and the hardware. `quick` takes
    small ones for a trial, and `full` the same large ones on any hardware. A run keeps the sizes that it began with.
    """
    seed: Seed = 0
    """Seeds the adapter's first weights, the order of the prompts and the sampling. The held-out split has
    `dataset.seed`.
    """
    name: Annotated[Annotated[str, Field(pattern=r"^[^/\\]+$")] | None, Role.BOOKKEEPING] = None
    """The last part of a new folder's name. `null` takes the algorithm's name."""
    output_root: Annotated[Path, Role.BOOKKEEPING] = Path("outputs")
    """Where new run folders go."""
    run_dir: Annotated[Path | None, Role.BOOKKEEPING | Role.PER_ATTEMPT] = None
    """The run's folder, or with `-m` the sweep's. If it holds a run, that run resumes. `null` makes a new folder under
    `output_root`.
    """
    dry_run: Annotated[bool, Role.BOOKKEEPING | Role.PER_ATTEMPT] = False
    """Check the config, the data, the rewards and any sbatch script, estimate memory and time, and run nothing. It
    needs no GPU, loads no weights of the policy, and makes no folder.
    """
    accept_changes: Annotated[bool, Role.PER_ATTEMPT] = Field(False, exclude=True)
    """Resume although your code, a template or another file that a setting names has changed, as after mending a reward
    that crashed. It holds for one command. A changed model or dataset is always refused.
    """
    branch_from: Annotated[Path | None, Role.PER_ATTEMPT] = Field(None, exclude=True)
    """A checkpoint to go on from as a new run. `exp branch` sets it."""
    origins: dict[str, str] = Field({}, exclude=True)  # why settings that were left open have their values
    reward_is_open: bool = Field(False, exclude=True)  # whether the data may bring rewards, since none were chosen
    model: ModelConfig
    dataset: Annotated[DatasetConfig, Role.DATA_ORDER]
    reward: Annotated[dict[str, RewardConfig], Role.EVALUATION]
    preference: Annotated[float | list[float] | None, Role.EVALUATION] = None
    """A share for each reward whose weight is not 0, in their order, such as `[0.3,0.7]`. The shares sum to 1, and
    multiply the weights. For two rewards, the first share is enough. Normalize the rewards first, so that they are on
    one scale.
    """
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
