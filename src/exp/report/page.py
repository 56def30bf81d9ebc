"""One HTML file that needs nothing else, and runs nothing."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from exp.report import charts
from exp.report.groups import SeedGroup
from exp.report.runs import RunResults
from exp.report.standings import ANSWERS_CAPTION
from exp.report.tables import RunComparison, fronts_caption, fronts_table, part_title
from exp.runs import sampled
from exp.runs.files import Row
from exp.runs.terminal.text import format_figure, printable

_PROMPTS_SHOWN = 4
_EXTREMES = 2  # of the best, and of the worst
_GROUP_SHOWN = 8
_LONGEST_TEXT = 1500


@dataclass(frozen=True)
class HeldOutExample:
    why: str
    prompt: str
    replies: list[tuple[str, str]]  # before and after, each with its scores


def render(report: RunComparison) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8"))
    page = template.render(
        report=report,
        colour=charts.colour,
        answers_caption=ANSWERS_CAPTION,
        fronts=[(fronts_table(f), fronts_caption(f), _embedded(charts.front_pictures(f))) for f in report.fronts],
        curves=_embedded([*charts.curves(report.groups), *charts.measures_against_kl(report.groups)]),
        profile=_embedded(charts.time_profile(report.groups)),
        rollouts=[(group, last) for group in report.groups if (last := _training_samples(group.runs[0]))],
        samples=[(group, samples) for group in report.groups if (samples := _held_out_examples(group))],
    )
    return printable(page)


def _embedded(pictures: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """As images, in which a browser runs nothing."""
    return [(title, f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}") for title, svg in pictures]


def _held_out_examples(group: SeedGroup) -> list[HeldOutExample]:
    if not (group.scored and "stop" in group.scored[0].latest[0]):
        return []
    examples = [] if group.scored[0].routes else _examples(group.scored[0], _PROMPTS_SHOWN, "")
    for name, part in group.parts.items():
        examples += _examples(part.scored[0], _PROMPTS_SHOWN // 2, f"{part_title(name)}. ")
    return examples


def _examples(run: RunResults, count: int, lead: str) -> list[HeldOutExample]:
    """The first prompts, which nobody chose, and the reply that scored highest, where a hacked reward shows."""
    firsts: dict[int, Row] = {}
    for row in run.latest:
        firsts.setdefault(row["prompt_id"], row)
        if len(firsts) == count:
            break
    best = max((row for row in run.latest if row["reward"] is not None), key=lambda row: row["reward"], default=None)
    chosen = [("", row) for row in firsts.values()] + [("Highest reward", row) for row in filter(None, [best])]
    shown = {row["prompt_id"] for _, row in chosen}
    before: dict[int, Row] = {}
    for row in (row for row in run.before if row["prompt_id"] in shown):
        before.setdefault(row["prompt_id"], row)
    trained = run.evaluated_at != "before"
    return [
        HeldOutExample(
            lead + why, _prompt(row), [_reply(run, before.get(row["prompt_id"])), _reply(run, row if trained else None)]
        )
        for why, row in chosen
    ]


def _prompt(row: Row) -> str:
    prompt = row["prompt"]
    text = prompt if isinstance(prompt, str) else "\n".join(f"{m['role']}: {m.get('content')}" for m in prompt)
    return text.strip() if len(text) <= _LONGEST_TEXT else f"… {text[-_LONGEST_TEXT:]}"


def _reply(run: RunResults, row: Row | None) -> tuple[str, str]:
    if row is None:
        return "", ""
    text, own = row["completion"], {name: score for name, score in row["rewards"].items() if name in run.rewards}
    scores = (f"{name} {format_figure(score)}" for name, score in own.items())
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]} …", ", ".join(scores)


@dataclass(frozen=True)
class TrainingSample:
    title: str
    scores: str
    prompt: list[tuple[str, str]]
    reply: list[tuple[str, str]]

    @classmethod
    def of(cls, row: Row, rank: str = "") -> "TrainingSample":
        prompt, reply = sampled.prompt_turns(row), [*sampled.reply_turns(row), *sampled.notes_of(row)]
        return cls(
            rank + sampled.describe_place(row), sampled.describe_scores(row), _shortened(prompt), _shortened(reply)
        )


@dataclass(frozen=True)
class TrainingSamples:
    """Those of a run's last step, as `exp samples` would choose them."""

    extremes: list[TrainingSample]
    group: list[TrainingSample]  # the one whose rewards differ most, best first


def _training_samples(run: RunResults) -> TrainingSamples | None:
    if not run.settings or (step := sampled.last_sampled_step(run.folder)) is None:
        return None
    rows = [row for row in sampled.Selection(step, step).rows(run.folder) if row["reward"] is not None]
    if not rows:
        return None
    best, worst, _ = sampled.extremes(rows, None, _EXTREMES, _EXTREMES)
    groups = (sorted(group, key=lambda row: -row["reward"]) for group in sampled.groups_of(rows))
    widest = max(groups, key=lambda group: group[0]["reward"] - group[-1]["reward"])
    shown = widest if len(widest) <= _GROUP_SHOWN else widest[: _GROUP_SHOWN // 2] + widest[-_GROUP_SHOWN // 2 :]
    extremes = [
        *(TrainingSample.of(row, "Best: ") for row in best),
        *(TrainingSample.of(row, "Worst: ") for row in worst),
    ]
    return TrainingSamples(extremes, list(map(TrainingSample.of, shown)) if len(shown) > 1 else [])


def _shortened(turns: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    half = _LONGEST_TEXT // 2
    return [(role, text if len(text) <= _LONGEST_TEXT else f"{text[:half]} … {text[-half:]}") for role, text in turns]
