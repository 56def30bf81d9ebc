"""A run as the report sees it. It may be running or have failed, so any of its files may be missing."""

import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from exp.compat.settings import comparable
from exp.config.flat import flattened, is_under
from exp.errors import UserError, first_line
from exp.runs.compute import device_seconds
from exp.runs.files import Row, read_json, read_rows
from exp.runs.folder import RunFolder

TOTAL = "reward"  # the weighted sum, or an offline stage's headline figure

_NUMBERS = {int, float, bool, type(None)}
_BOOKKEEPING = (
    *("format_version", "name", "output_root", "run_dir", "dry_run", "launcher", "export", "checkpoint", "eval.every"),
    *("trainer.save_steps", "trainer.save_strategy", "trainer.save_total_limit", "trainer.logging_steps"),
    "trainer.ddp_timeout",
)


class Measured(NamedTuple):
    mean: float
    std: float


@dataclass
class Run:
    folder: RunFolder
    status: str
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    rewards: dict[str, Row] = field(default_factory=dict)  # their settings, with the `measured` scale to show them on
    measured: dict[str, Measured] = field(default_factory=dict)  # the scales that its files are on
    metrics: list[Row] = field(default_factory=list)
    evaluation: Row = field(default_factory=dict)
    before: list[Row] = field(default_factory=list)
    latest: list[Row] = field(default_factory=list)  # the rows of its last evaluation
    evaluated_at: str = ""  # after, step-N or before
    device_seconds: dict[str, float] = field(default_factory=dict)  # by run, since soups share their ingredients
    ingredients: list[dict[str, Any]] = field(default_factory=list)  # the settings of a soup's runs
    problem: str = ""

    @classmethod
    def read(cls, folder: RunFolder, status: str) -> "Run":
        run = cls(folder, status)
        try:
            run._read_files()
        except (UserError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            return cls(folder, "unreadable", problem=first_line(error))
        return run

    @property
    def algorithm(self) -> str:
        return str(self.settings.get("algo._target_", "")).rpartition(".")[2]

    @property
    def seed(self) -> Any:
        """A soup's luck is that of its runs."""
        return ",".join(str(each["seed"]) for each in self.ingredients) or self.settings["seed"]

    @property
    def recipe(self) -> dict[str, Any]:
        """What other seeds of this run have in common with it."""
        soup = {"algo.runs": [without(each, "seed") for each in self.ingredients]} if self.ingredients else {}
        return without(self.settings, "seed") | soup

    @property
    def headline(self) -> str:
        """What its `reward` is."""
        row = self.latest[0]
        return TOTAL if "rewards" in row else "accuracy" if "accuracy" in row.get("metrics", {}) else "minus the loss"

    @property
    def is_final(self) -> bool:
        return self.evaluated_at == "after"

    def scores(self, name: str, by_text: bool = False, rows: list[Row] | None = None) -> dict[Any, float]:
        """Each prompt's mean. Between different held-out sets, only its text tells that a prompt is the same."""
        values: dict[Any, list[float]] = {}
        for row in self.latest if rows is None else rows:
            if (value := row["reward"] if name == TOTAL else row.get("rewards", {}).get(name)) is not None:
                value += self._total_shift(row) if name == TOTAL else self._shift(name, row)
                alike = by_text or "rewards" not in row  # an offline stage has several rows for one prompt
                values.setdefault(json.dumps(row["prompt"]) if alike else row["prompt_id"], []).append(value)
        return {prompt: statistics.fmean(each) for prompt, each in values.items()}

    def score_definition(self, name: str) -> Any:
        """Two runs' scores of this name can be compared if this is equal."""
        if name != TOTAL:
            return {key: value for key, value in self.rewards.get(name, {}).items() if key != "weight"}
        if self.latest and "rewards" not in self.latest[0]:
            return self.algorithm
        counted = {name: reward for name, reward in self.rewards.items() if reward["weight"]}
        return counted, self.evaluation.get(self.evaluated_at, {}).get("preference") or self.preference

    @property
    def preference(self) -> dict[str, float] | None:
        names, shares = [n for n, reward in self.rewards.items() if reward["weight"]], self.settings.get("preference")
        return dict(zip(names, shares, strict=True)) if shares else None

    def _shift(self, name: str, row: Row) -> float:
        """What takes a score from this run's own scale to the one that it is shown on."""
        own, shown = self.measured.get(name), self.rewards.get(name, {}).get("measured")
        if own is None or shown is None or own == shown or (score := row["rewards"].get(name)) is None:
            return 0.0
        return float((score * own.std + own.mean - shown.mean) / shown.std - score)

    def _total_shift(self, row: Row) -> float:
        shares = row.get("preference") or self.preference or {}
        return float(sum(self.rewards[n]["weight"] * shares.get(n, 1) * self._shift(n, row) for n in self.measured))

    def _read_files(self) -> None:
        folder = self.folder
        self.problem = (folder.read_record().get("error") or "").partition("\n")[0]
        if not folder.config_file.exists():  # a sweep's job that was refused
            return
        config, measured = folder.read_config_values(), read_json(folder.normalization)
        self.settings = _settings(config)
        sources = [RunFolder(Path(path)) for path in self.settings.get("algo.runs", [])]
        if all(source.config_file.exists() for source in sources):
            self.ingredients = [_settings(source.read_config_values()) for source in sources]
        self.rewards = config["reward"]
        for name in (name for name in self.rewards if name in measured):
            scale = Measured(float(measured[name]["mean"]), float(measured[name]["std"]))
            self.measured[name] = self.rewards[name]["measured"] = scale
        self.metrics, self.evaluation = list(read_rows(folder.metrics)), folder.read_evaluation()
        steps = sorted((file.stem for file in folder.path.glob("evals/step-*.jsonl")), key=lambda name: -int(name[5:]))
        labels = (label for label in ("after", *steps, "before") if folder.evaluation_file(label).exists())
        self.evaluated_at = next(labels, "")
        self.before, self.latest = (list(read_rows(folder.evaluation_file(m))) for m in ("before", self.evaluated_at))
        self.device_seconds = device_seconds(folder)
        self._check()

    def _check(self) -> None:
        """Here, where damage costs one run and not the report."""
        if self.evaluated_at and not self.latest:
            raise ValueError(f"evals/{self.evaluated_at}.jsonl is empty")
        if "front" in self.evaluation and not self.folder.evaluation_file("front").exists():
            raise ValueError("evals/front.jsonl is missing")
        if not all({"prompt_id", "prompt", "reward"} <= row.keys() for row in (*self.before, *self.latest)):
            raise ValueError("a row in evals/ lacks its prompt or reward")
        values = [*(v for row in self.metrics for v in row.values()), *(row["reward"] for row in self.latest)]
        if not (all("step" in row for row in self.metrics) and set(map(type, values)) <= _NUMBERS):
            raise ValueError("a metric or a reward is not a number")


def without(settings: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in comparable(flattened(config)).items() if not is_under(key, _BOOKKEEPING)}
