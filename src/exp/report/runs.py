"""A run as the report sees it. It may be running or have failed, so any of its files may be missing."""

import json
import statistics
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from exp.config.flat import flattened
from exp.config.parts import MIX
from exp.config.roles import Role
from exp.config.schema import SAMPLING_FIELDS, roles_of
from exp.data.records import as_messages
from exp.errors import first_line
from exp.report.overview import DAMAGE, Overview, overview
from exp.report.settings import RunSettings
from exp.rewards.missing import counted_scores
from exp.rewards.ranges import NO_RANGE, Range, range_of_sum
from exp.runs.compute import device_seconds, idle_shares, seconds_by_phase
from exp.runs.files import Row, read_json, read_rows
from exp.runs.folder import RunFolder
from exp.runs.metrics import headline_of
from exp.runs.migration import comparable, upgrade_metrics
from exp.runs.record import Branch
from exp.tasks.intervals import Domain, Scores

TOTAL = "reward"  # the weighted sum, or an offline stage's headline figure
SAMPLING = (*SAMPLING_FIELDS, "max_new_tokens")  # settings of `eval`, or of a part, that alone change a score

_OF_THE_TEACHERS_LOSS = ("algo.teacher", "algo.teacher_revision", "algo.beta", "trainer.temperature")
_NUMBERS = {int, float, bool, type(None)}
_NOT_A_NUMBER = "a metric or a reward is not a number"


class RowsOnDisk(Sequence[Row]):
    """A JSONL file as a list of rows that stay on disk, since a report may cover many runs with long logs.

    Rows that a running job adds later are left out, so that every pass sees the same.
    """

    def __init__(self, path: Path, check: Callable[[Row], None], where: Row | None = None) -> None:
        """`where` has the values that a row must have to count."""
        self._path, self._where, self._length = path, where or {}, 0
        self._first: Row = {}
        for row in self._rows():
            check(row)
            self._first, self._length = self._first or row, self._length + 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Row]:
        return islice(self._rows(), self._length)

    def _rows(self) -> Iterator[Row]:
        rows = read_rows(self._path)
        return (row for row in rows if self._where.items() <= row.items()) if self._where else rows

    def __getitem__(self, index: Any) -> Any:
        return self._first if index == 0 and self._length else list(self)[index]


class Measured(NamedTuple):
    mean: float
    std: float


@dataclass
class RunResults:
    folder: RunFolder
    status: str
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    rewards: dict[str, Row] = field(default_factory=dict)  # their settings, with the `measured` scale to show them on
    measured: dict[str, Measured] = field(default_factory=dict)  # the scales that its files are on
    metrics: Sequence[Row] = ()
    evaluation: Row = field(default_factory=dict)
    before: Sequence[Row] = ()
    latest: Sequence[Row] = ()  # the rows of its last evaluation
    evaluated_at: str = ""  # after, step-N or before
    device_seconds: dict[str, float] = field(default_factory=dict)  # by run, since soups share their ingredients
    ingredients: list[dict[str, Any]] = field(default_factory=list)  # the settings of a soup's runs
    parts: dict[str, "RunResults"] = field(default_factory=dict)  # each as if it were a run: sources/NAME and sets/NAME
    routes: dict[str, Any] = field(default_factory=dict)  # a mix's rewards, by source
    ranges: dict[str, Range] = field(default_factory=dict)  # as saved, by `reward` or `rewards/NAME`
    shares: dict[str, float] = field(default_factory=dict)  # by which a mix's sources count
    phases: dict[str, float] = field(default_factory=dict)  # seconds
    idle: dict[str, float] = field(default_factory=dict)  # by device, as a share of the steps' time
    branch: Branch | None = None
    problem: str = ""
    config: Row = field(default_factory=dict)
    _means: dict[Any, dict[str, Scores]] = field(default_factory=dict, repr=False, compare=False)  # by log and scales

    @classmethod
    def read(cls, folder: RunFolder, status: str) -> "RunResults":
        run = cls(folder, status)
        try:
            run._read_files()
        except DAMAGE as error:
            return cls(folder, "unreadable", problem=first_line(error))
        return run

    @classmethod
    def planned(cls, folder: RunFolder, config: Row) -> "RunResults":
        """One that has yet to start, and so has only its settings."""
        run = cls(folder, "queued", _settings(config), config["reward"])
        run._read_parts(config)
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
        return headline_of(self.latest[0])

    @cached_property
    def overview(self) -> Overview:
        return overview(self.folder, self.status)

    @cached_property
    def every_setting(self) -> RunSettings:
        return RunSettings.of(self.folder, self.config) if self.config else RunSettings(self.folder, {})

    @property
    def is_final(self) -> bool:
        return self.evaluated_at == "after"

    @property
    def _labels(self) -> tuple[str, str]:
        """A finished run is judged by its final model, which may be an earlier step's."""
        return "before", self.folder.exported_label() if self.is_final else self.evaluated_at

    @cached_property
    def prompts(self) -> frozenset[int]:
        """The held-out ones, by their text."""
        return frozenset(self._text_key(row) for row in self.latest)

    @cached_property
    def questions(self) -> frozenset[tuple[int, int]]:
        """The held-out prompts, each with what its replies were held against."""
        return frozenset((self._text_key(row), _hashed(_expected(row))) for row in self.latest)

    @cached_property
    def _shares_system_message(self) -> bool:
        first = _turns(self.latest[0])[0] if self.latest else [None]
        return first[0] in ("system", "developer") and all(_turns(row)[0] == first for row in self.latest)

    def _text_key(self, row: Row) -> int:
        """The same for a question that one run read as text and another as messages.

        A system message that every row has is the run's way to prompt, like `dataset.system_prompt`, which no row has.
        """
        return _hashed(_turns(row)[self._shares_system_message :])

    def metrics_with_evaluations(self) -> Iterator[Row]:
        return upgrade_metrics(self.metrics, self.evaluation)

    def scores(self, name: str, by_text: bool = False, rows: Sequence[Row] | None = None) -> Scores:
        """Each prompt's mean. Between different held-out sets, only its text tells that a prompt is the same."""
        rows = self.latest if rows is None else rows
        if not isinstance(rows, RowsOnDisk):
            return self._prompt_means(rows, by_text).get(name, {})
        key = rows, by_text, *(self.rewards[measured]["measured"] for measured in self.measured)
        if key not in self._means:
            self._means[key] = self._prompt_means(rows, by_text)
        return self._means[key].get(name, {})

    def _prompt_means(self, rows: Sequence[Row], by_text: bool) -> dict[str, Scores]:
        values: dict[str, dict[Any, array[float]]] = defaultdict(lambda: defaultdict(lambda: array("d")))
        for row in rows:
            alike = by_text or "rewards" not in row  # an offline stage has several rows for one prompt
            prompt: Any = self._text_key(row) if alike else row["prompt_id"]
            if "source" in row and (self.shares or not alike):  # each source numbers its own prompts
                prompt = row["source"], prompt
            for name, value in {**counted_scores(row), TOTAL: row["reward"]}.items():
                if value is not None:
                    shift = self._total_shift(row) if name == TOTAL else self._shift(name, row)
                    values[name][prompt].append(value + shift)
        return {name: {prompt: statistics.fmean(each[prompt]) for prompt in each} for name, each in values.items()}

    def domain(self, name: str) -> Domain:
        sources = {
            source: (share, self.parts[f"sources/{source}"]._range(name)) for source, share in self.shares.items()
        }
        return Domain(self._range(name), sources)

    def _range(self, name: str) -> Range:
        """A score's range, on the scale that it is shown on."""
        if name == TOTAL and self.measured and not self.routes:
            shares = self._evaluated_preference or {}
            return range_of_sum((r["weight"] * shares.get(n, 1), self._range(n)) for n, r in self.rewards.items())
        saved = self.ranges.get(name if name == TOTAL else f"rewards/{name}", NO_RANGE)
        if not (own := self.measured.get(name)):
            return saved
        shown = self.rewards[name]["measured"]
        return saved.mapped(own.std / shown.std, (own.mean - shown.mean) / shown.std)

    def unlike(self, other: "RunResults", name: str) -> str | None:
        """A setting by which the two runs' scores of this name mean different things, and so can't be compared."""
        mine, theirs = (run._meaning(name) for run in (self, other))
        return next((key for key in mine | theirs if mine.get(key) != theirs.get(key)), None)

    def _meaning(self, name: str) -> dict[str, Any]:
        own = self.score_definition(name)
        return flattened({**(own if name == TOTAL else {f"reward.{name}": own}), "dataset.shares": self.shares})

    def score_definition(self, name: str) -> dict[str, Any]:
        """The settings that say what a score means."""
        if name != TOTAL:
            return _scoring_settings(self.rewards.get(name, {}))
        if not self.rewards or (self.latest and "rewards" not in self.latest[0]):  # a loss, or a stage's own figure
            of_the_loss = _OF_THE_TEACHERS_LOSS if "algo.teacher" in self.settings else ()
            return {"algo": self.algorithm, **{key: self.settings.get(key) for key in of_the_loss}}
        counted = {
            n: {**self.score_definition(n), "weight": r["weight"]} for n, r in self.rewards.items() if r["weight"]
        }
        routes = {source: {"rewards": rewards or "all"} for source, rewards in self.routes.items()}
        return {"reward": counted, "preference": self._evaluated_preference, "dataset.sources": routes}

    @property
    def _evaluated_preference(self) -> dict[str, float] | None:
        return self.evaluation.get(self.evaluated_at, {}).get("preference") or self.preference

    @property
    def preference(self) -> dict[str, float] | None:
        names, shares = [n for n, reward in self.rewards.items() if reward["weight"]], self.settings.get("preference")
        if isinstance(shares, dict):  # a part's
            return shares
        return dict(zip(names, shares, strict=True)) if shares else None

    def _shift(self, name: str, row: Row) -> float:
        """What takes a score from this run's own scale to the one that it is shown on."""
        own, shown = self.measured.get(name), self.rewards.get(name, {}).get("measured")
        if own is None or shown is None or own == shown or (score := counted_scores(row).get(name)) is None:
            return 0.0
        return float((score * own.std + own.mean - shown.mean) / shown.std - score)

    def _total_shift(self, row: Row) -> float:
        shares = row.get("preference") or self.preference or {}
        return float(sum(self.rewards[n]["weight"] * shares.get(n, 1) * self._shift(n, row) for n in self.measured))

    def _read_files(self) -> None:
        folder = self.folder
        self.problem = (self.overview["error"] or "").partition("\n")[0]
        if not folder.config_file.exists():  # a sweep's job that was refused
            return
        config, measured = folder.read_config_values(), read_json(folder.normalization)
        self.config, self.settings = deepcopy(config), _settings(config)
        sources = [RunFolder(Path(path)) for path in self.settings.get("algo.runs", [])]
        if all(source.config_file.exists() for source in sources):
            self.ingredients = [_settings(source.read_config_values()) for source in sources]
        self.rewards = config["reward"]
        for name in (name for name in self.rewards if name in measured):
            scale = Measured(float(measured[name]["mean"]), float(measured[name]["std"]))
            self.measured[name] = self.rewards[name]["measured"] = scale
        self.metrics, self.evaluation = RowsOnDisk(folder.metrics, _check_metrics), folder.read_evaluation()
        steps = [f"step-{step}" for step in reversed(folder.evaluated_steps())]
        labels = (label for label in ("after", *steps, "before") if folder.evaluation_file(label).exists())
        self.evaluated_at = next(labels, "")
        self.before, self.latest = (RowsOnDisk(folder.evaluation_file(label), _check_reply) for label in self._labels)
        self.device_seconds, self.phases, self.idle = (
            device_seconds(folder),
            seconds_by_phase(folder),
            idle_shares(folder),
        )
        if branch := folder.read_record().branch:
            self.branch, self.settings["branch"] = branch, self.every_setting.saved["branch"]
        self._check()
        self._read_parts(config)

    def _read_parts(self, config: Row) -> None:
        summary = self.evaluation.get("after") or self.evaluation.get("before") or {}
        self.ranges, self.shares = _ranges_in(summary), summary.get("shares", {})
        self._read_sources(config["dataset"]["sources"] if config.get("dataset", {}).get("_target_") == MIX else {})
        self._read_sets(config.get("eval", {}).get("sets") or {})
        for key, part in self.parts.items():
            kind, _, name = key.partition("/")
            part.ranges = _ranges_in(summary.get(kind, {}).get(name, {}))

    def _read_sources(self, sources: dict[str, Row]) -> None:
        self.routes = {name: source["rewards"] for name, source in sources.items()}
        for name, source in sources.items():
            rewards = {reward: self.rewards[reward] for reward in source["rewards"] or self.rewards}
            part = self._part(source, rewards, self.folder.evaluation_file, {"source": name})
            part.evaluation = {"fingerprint": self.evaluation.get("fingerprint")}
            self.parts[f"sources/{name}"] = part

    def _read_sets(self, sets: dict[str, Row]) -> None:
        summaries = (self.evaluation.get("before") or self.evaluation.get("after") or {}).get("sets", {})
        for name, settings in sets.items():
            rewards = {reward: self._reward_of_set(reward, settings) for reward in settings["rewards"] or self.rewards}
            part = self._part(settings, rewards, self.folder.sets_file, {"set": name})
            part.evaluation = {"fingerprint": summaries.get(name, {}).get("fingerprint")}
            if settings["rewards"] or settings["reward"]:
                part.settings["preference"] = None
            self.parts[f"sets/{name}"] = part

    def _reward_of_set(self, name: str, settings: Row) -> Row:
        if not (own := settings["reward"].get(name)):
            return self.rewards[name]
        return dict(own) if "_target_" in own else without(self.rewards[name], "measured") | dict(own)

    def _part(self, settings: Row, rewards: dict[str, Row], file: Callable[[str], Path], where: Row) -> "RunResults":
        sampling = {f"eval.{key}": settings[key] for key in SAMPLING if settings.get(key) is not None}
        before, latest = (RowsOnDisk(file(label), _check_reply, where) if self.latest else () for label in self._labels)
        return replace(
            self,
            settings=self.settings | sampling | {"preference": self.preference},
            rewards=rewards,
            measured={name: scale for name, scale in self.measured.items() if "measured" in rewards.get(name, {})},
            before=before,
            latest=latest,
            parts={},
            routes={},
            shares={},
            _means={},
        )

    def _check(self) -> None:
        """Find damage now, when it costs one run and not the report."""
        if self.evaluated_at and not self.latest:
            raise ValueError(f"evals/{self.evaluated_at}.jsonl is empty")
        if "front" in self.evaluation and not self.folder.evaluation_file("front").exists():
            raise ValueError("evals/front.jsonl is missing")


def _turns(row: Row) -> list[list[Any]]:
    turns = [(turn["role"], turn.get("content")) for turn in as_messages(row["prompt"])]
    return [[role, content.strip() if isinstance(content, str) else content] for role, content in turns]


def _expected(row: Row) -> list[Any]:
    """The right answers that the rewards logged, or the given replies on which a loss was taken."""
    if "rewards" not in row:
        return [row.get(name) for name in ("completion", "chosen", "rejected")]
    return sorted({text for name, text in row.get("extra", {}).items() if name.endswith("/expected")})


def _hashed(value: Any) -> int:
    return xxhash.xxh3_128_intdigest(json.dumps(value).encode())


def _ranges_in(summary: Row) -> dict[str, Range]:
    return {name: Range(**ends) for name, ends in summary.get("ranges", {}).items()}


def _check_metrics(row: Row) -> None:
    if "step" not in row or not set(map(type, row.values())) <= _NUMBERS:
        raise ValueError(_NOT_A_NUMBER)


def _check_reply(row: Row) -> None:
    if not {"prompt_id", "prompt", "reward"} <= row.keys():
        raise ValueError("a row in evals/ lacks its prompt or reward")
    if not set(map(type, (row["reward"], *row.get("rewards", {}).values()))) <= _NUMBERS:
        raise ValueError(_NOT_A_NUMBER)


def without(settings: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that tell one experiment from another."""
    settings = comparable(flattened(config))
    return {key: value for key, value in settings.items() if Role.POOLED not in roles_of(key, settings)}


def _scoring_settings(reward: Row) -> Row:
    """The settings of a reward that decide the scores that it gives."""
    settings, ignored = flattened(reward, "reward.NAME."), Role.KEEPS_SCORES | Role.POOLED
    return {key: value for key, value in reward.items() if not roles_of(f"reward.NAME.{key}", settings) & ignored}
