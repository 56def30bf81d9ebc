"""The scores of one evaluation, with their intervals, and how they are saved."""

import itertools
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from exp.config.measures import Bound, Verdict
from exp.rewards.missing import counted_scores
from exp.rewards.ranges import NO_RANGE, SHARE, Range, Ranges, range_in
from exp.runs.files import Row, read_rows, write_rows
from exp.runs.folder import RunFolder
from exp.runs.metrics import PARTS, Scalars, scalars_of
from exp.runs.warnings import count_replies
from exp.tasks.answers import accuracy_by_answer
from exp.tasks.intervals import Domain, Summary, summarise, summarise_pooled, weighted

_FEWEST_WORDS = 6  # shorter replies, such as a number or "yes", have a right to be alike
_FEWEST_PROMPTS = 5


@dataclass(frozen=True)
class Evaluation:
    rows: list[Row]  # one per completion
    reward: Summary
    rewards: dict[str, Summary]
    metrics: dict[str, Summary]
    front: Sequence["Evaluation"] = ()  # over a grid of preferences
    sources: Mapping[str, "Evaluation"] = field(default_factory=dict)  # a mix's, whose rows are among these
    sets: Mapping[str, "Evaluation"] = field(default_factory=dict)  # of `eval.sets`, whose rows are not
    fingerprint: str | None = None  # of a set's prompts
    bounds: Mapping[str, Bound] = field(default_factory=dict)  # by reward
    similarity: float | None = None  # of the replies to different prompts
    ranges: Ranges = field(default_factory=dict)
    shares: Mapping[str, float] = field(default_factory=dict)  # by which the sources count; with none, by their prompts
    replies: Mapping[str, int] = field(default_factory=dict)  # how many there are, and how many were cut or looping
    answers: Mapping[str, Row] = field(default_factory=dict)  # the accuracy for each, if there are few

    @classmethod
    def of(cls, rows: list[Row], ranges: Ranges | None = None) -> "Evaluation":
        ranges = ranges or {}
        by_prompt = [list(group) for _, group in itertools.groupby(rows, lambda r: (r.get("source"), r["prompt_id"]))]
        each = {
            n: summarise(
                ([counted_scores(row)[n] for row in own] for own in by_prompt), range_in(ranges, f"rewards/{n}")
            )
            for n in rows[0]["rewards"]
        }
        total = summarise(([row["reward"] for row in own] for own in by_prompt), range_in(ranges, "reward"))
        scored = cls(rows, total, each, _metrics(by_prompt, ranges), ranges=ranges)
        return replace(
            scored, similarity=similarity_of(rows), replies=count_replies(rows), answers=accuracy_by_answer(rows)
        )

    def with_sources(self, sources: Mapping[str, "Evaluation"], shares: Mapping[str, float]) -> "Evaluation":
        """With the evaluations of the sources of its rows. Each figure becomes the mean of theirs, by their shares."""
        whole = replace(self, sources=sources, answers={} if sources else self.answers)  # each source has its own
        if not (shares and all(shares.values())):  # algo=eval may have no training rows for a share to follow
            return whole

        def mixed(kind: str) -> dict[str, Summary]:
            parts = [(shares[name], getattr(source, kind)) for name, source in sources.items()]
            return {n: weighted((share, own[n]) for share, own in parts if n in own) for n in getattr(self, kind)}

        total = weighted((shares[name], source.reward) for name, source in sources.items())
        rewards, metrics = mixed("rewards"), mixed("metrics")
        return replace(whole, reward=total, rewards=rewards, metrics=metrics, shares=shares)

    def domain(self, name: str) -> Domain:
        """The range of `reward` or `rewards/NAME`, and for a mix each source's share."""
        sources = {n: (share, range_in(self.sources[n].ranges, name)) for n, share in self.shares.items()}
        return Domain(range_in(self.ranges, name), sources)

    @classmethod
    def from_summary(cls, summary: Row) -> "Evaluation":
        """An evaluation as `summary` saved it, which is without its rows."""
        sources, sets = ({n: cls.from_summary(s) for n, s in summary.get(kind, {}).items()} for kind in PARTS)
        ranges = {name: Range(**within) for name, within in summary.get("ranges", {}).items()}
        whole = cls([], summary["reward"], summary["rewards"], summary.get("metrics", {}), ranges=ranges)
        whole = replace(whole, shares=summary.get("shares", {}))
        return replace(whole, sources=sources, sets=sets, similarity=summary.get("similarity"))

    def read_saved(self, folder: RunFolder, label: str) -> "Evaluation":
        """Another evaluation of the same run, from its saved rows, with the ranges, shares and bounds of this one."""
        rows, of_sets = (list(read_rows(file(label))) for file in (folder.evaluation_file, folder.sets_file))
        sources = {
            n: self.of(_with_own_rewards(own), self.sources[n].ranges) for n, own in _grouped_by(rows, "source").items()
        }
        sets = {name: self.of(own, self.sets[name].ranges) for name, own in _grouped_by(of_sets, "set").items()}
        return replace(self.of(rows, self.ranges).with_sources(sources, self.shares), sets=sets, bounds=self.bounds)

    @property
    def verdicts(self) -> dict[str, Verdict]:
        return {n: bound.verdict_on(self.rewards[n]) for n, bound in self.bounds.items()}

    def summary(self) -> Row:
        asked = {key: value for key, value in self.rows[0].items() if key in ("preference", "desired")}
        parts = {kind: {name: part.summary() for name, part in getattr(self, kind).items()} for kind in PARTS}
        bounds = {name: {**asdict(self.bounds[name]), "verdict": verdict} for name, verdict in self.verdicts.items()}
        scores = ("reward", *(f"rewards/{name}" for name in self.rewards))
        ranges = {name: asdict(within) for name in scores if (within := range_in(self.ranges, name)) != NO_RANGE}
        optional: Row = {"metrics": self.metrics, "fingerprint": self.fingerprint, "bounds": bounds, **parts}
        optional |= {"ranges": ranges, "shares": self.shares, "replies": self.replies, "answers": self.answers}
        asked |= {} if self.similarity is None else {"similarity": self.similarity}
        return {**asked, "reward": self.reward, "rewards": self.rewards, **{k: v for k, v in optional.items() if v}}

    def save(self, folder: RunFolder, label: str, fingerprint: str) -> None:
        folder.evaluation_file(label).parent.mkdir(exist_ok=True)
        write_rows(folder.evaluation_file(label), self.rows)
        if self.sets:
            folder.sets_file(label).parent.mkdir(exist_ok=True)
            write_rows(folder.sets_file(label), ({"set": n, **row} for n, s in self.sets.items() for row in s.rows))
        if self.front:
            write_rows(folder.evaluation_file("front"), (row for point in self.front for row in point.rows))
            folder.update_evaluation(front=[point.summary() for point in self.front])
        if label in ("before", "after"):
            folder.update_evaluation(**{label: self.summary()}, fingerprint=fingerprint)

    def scalars(self) -> Scalars:
        return scalars_of(self.summary(), "eval/")


def _grouped_by(rows: Sequence[Row], key: str) -> dict[str, list[Row]]:
    return {name: list(own) for name, own in itertools.groupby(rows, lambda row: row.get(key)) if name}


def _with_own_rewards(rows: Sequence[Row]) -> list[Row]:
    names = [name for name in rows[0]["rewards"] if any(row["rewards"][name] is not None for row in rows)]
    return [{**row, "rewards": {name: row["rewards"][name] for name in names}} for row in rows]


def pass_at(k: int, results: Sequence[float]) -> float:
    """The chance that k of these samples, drawn without replacement, hold a right one (Chen et al., 2021)."""
    return 1 - math.comb(len(results) - int(sum(results)), k) / math.comb(len(results), k)


def _metrics(by_prompt: Sequence[Sequence[Row]], ranges: Ranges) -> dict[str, Summary]:
    groups = [[row.get("metrics", {}) for row in group] for group in by_prompt]
    names = dict.fromkeys(name for group in groups for row in group for name in row)
    pooled = {name for group in by_prompt for row in group for name in row.get("counts", {})}
    summaries = {}
    for name in names:
        values = [[row[name] for row in group if name in row] for group in groups]
        summaries[name] = _pooled(name, by_prompt) if name in pooled else summarise(values, range_in(ranges, name))
        summaries |= {derived: summary for derived, summary in _pass_at_k(name, values).items() if derived not in names}
    return summaries


def _pooled(name: str, by_prompt: Sequence[Sequence[Row]]) -> Summary:
    return summarise_pooled(
        [(row["metrics"][name], row.get("counts", {}).get(name, 1)) for row in group if name in row.get("metrics", {})]
        for group in by_prompt
    )


def _pass_at_k(name: str, values: Sequence[Sequence[float]]) -> dict[str, Summary]:
    """pass@k, for a metric NAME/exact or NAME/exact/TASK that is always 0 or 1."""
    parts = name.split("/")
    if "exact" not in parts[1:] or not set(itertools.chain(*values)) <= {0, 1}:
        return {}
    place, samples = parts.index("exact", 1), max(map(len, values))
    summaries = {}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))} - {1}):
        passes = ([pass_at(k, results)] for results in values if len(results) >= k)
        summaries["/".join([*parts[:place], f"pass@{k}", *parts[place + 1 :]])] = summarise(passes, SHARE)
    return summaries


def similarity_of(rows: Sequence[Row]) -> float | None:
    """How alike replies to different prompts are: the mean share of one's word pairs that the other has too."""
    by_prompt = defaultdict(list)
    for row in rows:
        if len(words := re.findall(r"[^\W\d]+", row["completion"].casefold())) >= _FEWEST_WORDS:
            by_prompt[row.get("source"), row["prompt_id"]].append(set(itertools.pairwise(words)))
    if len(by_prompt) < _FEWEST_PROMPTS:
        return None
    everywhere = Counter(pair for replies in by_prompt.values() for pairs in replies for pair in pairs)
    count, shares = sum(map(len, by_prompt.values())), []
    for replies in by_prompt.values():
        own, others = Counter(pair for pairs in replies for pair in pairs), count - len(replies)
        shares += [sum(everywhere[pair] - own[pair] for pair in pairs) / len(pairs) / others for pairs in replies]
    return statistics.fmean(shares)
