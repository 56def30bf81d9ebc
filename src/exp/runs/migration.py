"""The files of a run of any release, as today's would have written them.

Each file passes through its `upgrade_` function as it is read, so no other code knows an earlier format. Reading
changes nothing on disk. The upgraded values are stored once the run goes on.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta, timezone
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from exp.config.flat import Settings, each_text, flattened, value_of, with_value
from exp.config.rules import RULES, Rules
from exp.config.schema import ACCURACY, FORMAT_VERSION, Component, RunConfig
from exp.runs.files import Row, checksum_of, read_json
from exp.runs.modules import IMPORT_PATH_KEYS
from exp.runs.record import RunRecord, now

# Old dotted name -> today's, for whatever a saved config may name in `_target_`. An entry is never removed.
MOVED_TARGETS = {
    f"exp.data.{name}": f"exp.data.named.{name}"
    for name in (
        *(f"{name}.load_{name}" for name in "complaints episodes gsm8k gym hh instructions squad summarize".split()),
        "instructions.load_ifeval",
    )
}

_HTTP, _INSTRUCTIONS = "exp.rewards.http.HttpReward", "exp.rewards.instructions.Instructions"
_SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# Settings that some release lacked, each with the value that does what it did. An entry is never removed.
_ADDED_TO_REWARDS: dict[str, Settings] = {
    ACCURACY: {"leading_zeros": "keep"},
    _HTTP: {"batch_size": None, "threads": 8},
    _INSTRUCTIONS: {"published": True},
    "exp.rewards.function.from_function": {"messages": False, "factory": False},
}
_UNFILTERED = {"top_k": 0, "top_p": 1.0, "min_p": None, "repetition_penalty": 1.0}
_ADDED: Settings = {
    **{f"eval.{name}": value for name, value in _UNFILTERED.items()},
    "dataset.encoding": None,
    "dataset.ignore_columns": None,
    **dict.fromkeys(("*.prompt_template", "*.completion_template", "*.answer_form")),  # of any dataset
    "model.lora.tokens": [],
    "model.lora.end_token": False,
    "model.lora.experts": False,
    "hardware.samplers": 0,
    "hardware.onednn": False,
    "export.merge_dtype": "auto",
    "export.weights": "last",
    "algo.turns": "last",
    "algo.keep_unfinished": False,
    **dict.fromkeys(("eval.measure", "eval.patience", "reward.*.at_least", "reward.*.at_most")),
    **{"bounds.rate": 0.1, "bounds.damping": 3.0, "bounds.max_multiplier": 10.0},
    **dict.fromkeys(("reward.*.range", "reward.*.shapes", "eval.sets.*.range", "eval.sets.*.shapes")),
    **dict.fromkeys(("reward.*.concurrency", "eval.sets.*.concurrency")),
    "algo.lag": 0,
    "algo.levels": None,
    "algo.keep_thoughts": False,
    "algo.dynamic_sampling": None,
    **dict.fromkeys(("algo.advantage", "algo.advantage_kwargs", "algo.loss", "algo.loss_kwargs")),
    **{f"reward.*.{name}": default for added in _ADDED_TO_REWARDS.values() for name, default in added.items()},
}


_EXPORTED_IN_VERSION_1 = re.compile(
    r"(adapter_model|model(-\d{5}(-of-\d{5})?)?)\.safetensors|README\.md|chat_template\.jinja|"
    r"(sources/[^/]+/)?prompt(\.jinja|ing\.json)|"
    r"((adapter_|generation_|tokenizer_)?config|tokenizer|model\.safetensors\.index|steering|reward_usage)\.json"
)
_ZONE_STEP = timedelta(minutes=15)


def upgrade_config(values: Settings) -> Settings:
    """`config.yaml`. Changes `values`."""
    if values["format_version"] == 1:
        _to_version_2(values)
    return dict(each_text(values, _new_name))


def rules_of(values: Settings) -> Rules:
    """The rules that the run of an upgraded config keeps to."""
    return RULES[values["dataset"].get("read_as_version")]


def with_new_names(config: RunConfig) -> RunConfig:
    """Rename moved targets, since the command that began a stored run names them where they were then."""
    for key, value in flattened(config.model_dump(mode="json")).items():
        section, _, name = key.rpartition(".")
        if (renamed := each_text(value, _new_name, name)) != value:
            is_field = name == "_target_" and isinstance(value_of(config, section), Component)
            config = with_value(config, f"{section}.target" if is_field else key, renamed)
    return config


def _new_name(key: str, text: str) -> str:
    return MOVED_TARGETS.get(text.replace(":", "."), text) if key in IMPORT_PATH_KEYS else text


def _to_version_2(values: Settings) -> None:
    """Writes out what both releases of version 1 took for granted, where today's default is another."""
    dataset, algo = (values.get(name) or {} for name in ("dataset", "algo"))
    values["format_version"] = 2
    values.setdefault("scale", "quick")
    values["eval"] = _UNFILTERED | values.get("eval", {})
    dataset["read_as_version"] = dataset.get("read_as_version", 1) or 2  # the first release had no such key
    if lora := values.get("model", {}).get("lora"):
        lora |= {"tokens": [], "end_token": False, "experts": False} | lora
    for reward in _rewards_in(values):
        if (target := str(reward.get("_target_")).replace(":", ".")) in (ACCURACY, _HTTP, _INSTRUCTIONS):
            reward |= _ADDED_TO_REWARDS[target] | reward
    if algo.get("_target_") == "exp.algos.offline.sft.SFT":
        algo.setdefault("turns", "last")
    if _learns_from_given_replies(values):
        values["reward"] = {}  # they were never called


def _rewards_in(values: Settings) -> Iterator[Settings]:
    for section in (values, *(values.get("eval", {}).get("sets") or {}).values()):
        yield from (section.get("reward") or {}).values()


def _learns_from_given_replies(values: Settings) -> bool:
    """A copy of such an algorithm shows by having no length for its evaluation, and the reward that nobody chose."""
    paths = [reward.get("path") for reward in values.get("reward", {}).values()]
    is_copy = not values.get("eval", {}).get("max_new_tokens") and paths == [_SENTIMENT]
    return is_copy or str(values.get("algo", {}).get("_target_")).startswith("exp.algos.offline.")


def comparable(settings: Settings) -> Settings:
    """These flattened settings without what only tells one release from another."""
    return {key: value for key, value in settings.items() if not _is_only_newer(key, value)}


def _is_only_newer(key: str, value: Any) -> bool:
    is_default = any(fnmatchcase(key, added) and value == default for added, default in _ADDED.items())
    return is_default or key == "dataset.read_as_version"


def value_before_added(key: str, otherwise: Any) -> Any:
    """What a run did that has no such key, since its release didn't."""
    return next((default for added, default in _ADDED.items() if fnmatchcase(key, added)), otherwise)


def in_saved_sections(keys: Iterable[str], saved: Settings) -> set[str]:
    """These dotted keys, without those of a section that was added after the config was saved."""
    return {key for key in keys if key.partition(".")[0] in saved}


def only_newer_arguments(target: str, arguments: Settings) -> set[str]:
    """The arguments of a reward that an earlier release didn't have, and that change no score."""
    added = _ADDED_TO_REWARDS.get(target.replace(":", "."), {})
    return {name for name, default in added.items() if arguments.get(name) == default}


def corrections(config: RunConfig) -> list[str]:
    """What a run that the first release began now does otherwise, because it was wrong."""
    if config.dataset.read_as_version != 1:
        return []
    path, dtype, trainer = Path(config.model.path), config.model.dtype, config.trainer
    from_adapter = any((folder / "adapter_config.json").exists() for folder in (path, path / "final_model"))
    in_16_bits = dtype in ("bfloat16", "float16") or (dtype == "auto" and config.hardware.bf16)
    weighs_samples = trainer.get("use_vllm") and trainer.get("vllm_importance_sampling_correction", True)
    changes = []
    if from_adapter and in_16_bits:
        changes.append("model.path's adapter is merged with unbiased rounding, where 16 bits lost most of a small one")
    if weighs_samples and config.algo.target.endswith((".PPO", ".RLOO")):
        changes.append(
            "vLLM's samples are weighted for the gap to the trainer's probabilities "
            "(trainer.vllm_importance_sampling_correction)"
        )
    return [f"unlike in the release that began this run, {change}" for change in changes]


def upgrade_record(values: Row) -> Row:
    """`run.json`. Version 2 only added fields, and the default of each says what a run did without it."""
    return values | {"format_version": FORMAT_VERSION}


def upgrade_inputs(file: Path, record: RunRecord) -> Row:
    """`inputs.json`, which the first release didn't keep, and in which the second kept no time zone."""
    saved = read_json(file)
    if saved.get("began") and saved.get("utc_offset"):
        return saved
    began = saved.get("began") or record.started or now()
    moment = datetime.fromisoformat(began)
    zone = _zone_by_name(Path(record.branch.trunk) if record.branch else file.parent, file.name, moment)
    return saved | {"began": began, "utc_offset": f"{moment.astimezone(zone):%z}"}


def _zone_by_name(run: Path, inputs_name: str, moment: datetime) -> timezone | None:
    """A folder that we named, a run's or a sweep's, has the local time of a moment before its first run began."""
    first_job = read_json(run.parent / "0" / inputs_name).get("began") if run.name.isdigit() else None
    name, moment = (run.parent.name, datetime.fromisoformat(first_job)) if first_job else (run.name, moment)
    try:
        ahead = datetime.strptime(name[:19], "%Y-%m-%d_%H-%M-%S").replace(tzinfo=UTC) - moment
    except ValueError:
        return None
    offset = round(ahead / _ZONE_STEP) * _ZONE_STEP
    is_zone = abs(offset - ahead) <= timedelta(minutes=1) and abs(offset) <= timedelta(hours=14)
    return timezone(offset) if is_zone else None


def predates_checksums(seal: Row) -> bool:
    return seal.keys() == {"step", "score", "data", "sizes"} and isinstance(seal["sizes"], dict)


def upgrade_seal(seal: Row) -> Row:
    """A checkpoint's `complete.json`."""
    return {"checksums": {}, "mark": "", "is_closing": False, "is_reviewed": seal["score"] is not None} | seal


def upgrade_sample(row: Row, weights: dict[str, float]) -> Row:
    """A row of `samples.jsonl`. The first release saved no total of its rewards."""
    if "reward" not in row:
        terms = [weight * score for name, weight in weights.items() if (score := row["rewards"].get(name)) is not None]
        row["reward"] = sum(terms) if terms else None
    return row


def upgrade_metrics(metrics: Sequence[Row], evaluation: Row) -> Iterator[Row]:
    """`metrics.jsonl`, where the first release logged no evaluations before and after training."""
    if not (metrics and metrics[0]["step"] == 0):
        yield {"step": 0, **_held_out_means(evaluation.get("before"))}
    row = {"step": 0}
    for row in metrics:
        yield row
    if row["step"] and "eval/reward" not in row:
        yield {"step": row["step"], **_held_out_means(evaluation.get("after"))}


def _held_out_means(summary: Row | None) -> Row:
    if not summary:
        return {}
    parts = {f"{kind}/{name}": part for kind in ("sources", "sets") for name, part in summary.get(kind, {}).items()}
    return {
        "eval/reward": summary["reward"]["mean"],
        "eval/similarity": summary.get("similarity"),
        **{f"eval/rewards/{name}": each["mean"] for name, each in summary.get("rewards", {}).items()},
        **{f"eval/{name}/reward": part["reward"]["mean"] for name, part in parts.items()},
    }


def signature_folders(run: Path) -> tuple[Path, ...]:
    """Where `signature.json` may be. It was once kept among the logs."""
    return run, run / "logs"


def upgrade_piece(piece: Row) -> Row:
    """A line of a journal, such as `round-N.jsonl`. Earlier releases wrote no checksum."""
    return piece | {"checksum": checksum_of(piece)} if piece.keys() == {"data", "rows"} else piece


def trained_on_unlisted_rows(dataset: Settings, listed: int, read_config: Callable[[], Settings]) -> bool:
    """Whether a run that lists so many training prompts may have had others of `dataset`. Earlier ones list none."""
    return not listed and not _origins(dataset).isdisjoint(_origins(read_config()["dataset"]))


def _origins(dataset: Settings) -> set[str]:
    return {part.get("path") or part["_target_"] for part in (dataset.get("sources") or {"": dataset}).values()}


def unlisted_exports(names: list[str]) -> list[str]:
    """The files that a run wrote into a final model of version 1, which holds no list of them."""
    return [name for name in names if _EXPORTED_IN_VERSION_1.fullmatch(name)]
