"""One HTML file that needs nothing else, and runs nothing."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from exp.comparison import charts
from exp.comparison.groups import Group
from exp.comparison.tables import Comparison, fronts_caption, fronts_table
from exp.runs.files import Row

_PROMPTS_SHOWN = 4
_LONGEST_TEXT = 1500


@dataclass(frozen=True)
class Example:
    why: str
    prompt: str
    replies: list[tuple[str, str]]  # before and after, each with its scores


def render(comparison: Comparison) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8"))
    return template.render(
        comparison=comparison,
        colour=charts.colour,
        fronts=[(fronts_table(f), fronts_caption(f), _embedded(charts.front_pictures(f))) for f in comparison.fronts],
        curves=_embedded(charts.curves(comparison.groups)),
        samples=[(group, samples) for group in comparison.groups if (samples := _samples(group))],
    )


def _embedded(pictures: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """As images, in which a browser runs nothing."""
    return [(title, f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}") for title, svg in pictures]


def _samples(group: Group) -> list[Example]:
    """The first prompts, which nobody chose, and the reply that scored highest, where a hacked reward shows."""
    run = group.scored[0] if group.scored else None
    if not (run and "stop" in run.latest[0]):
        return []
    firsts: dict[int, Row] = {}
    for row in run.latest:
        firsts.setdefault(row["prompt_id"], row)
        if len(firsts) == _PROMPTS_SHOWN:
            break
    best = max((row for row in run.latest if row["reward"] is not None), key=lambda row: row["reward"], default=None)
    chosen = [("", row) for row in firsts.values()] + [("Highest reward", row) for row in filter(None, [best])]
    shown = {row["prompt_id"] for _, row in chosen}
    before: dict[int, Row] = {}
    for row in (row for row in run.before if row["prompt_id"] in shown):
        before.setdefault(row["prompt_id"], row)
    trained = run.evaluated_at != "before"
    return [
        Example(why, _prompt(row), [_reply(before.get(row["prompt_id"])), _reply(row if trained else None)])
        for why, row in chosen
    ]


def _prompt(row: Row) -> str:
    prompt = row["prompt"]
    text = prompt if isinstance(prompt, str) else "\n".join(f"{m['role']}: {m.get('content')}" for m in prompt)
    return text.strip() if len(text) <= _LONGEST_TEXT else f"… {text[-_LONGEST_TEXT:]}"


def _reply(row: Row | None) -> tuple[str, str]:
    if row is None:
        return "", ""
    text, scores = row["completion"], (f"{k} {'-' if v is None else f'{v:.2f}'}" for k, v in row["rewards"].items())
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]} …", ", ".join(scores)
