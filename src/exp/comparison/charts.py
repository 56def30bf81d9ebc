"""The page's pictures, as SVG."""

import io
import itertools
import statistics
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from exp.comparison.fronts import Fronts, Method, Point
from exp.comparison.groups import Group
from exp.comparison.runs import Run
from exp.evaluation.intervals import Summary
from exp.terminal.text import inert

_MOST_POINTS = 60  # on a curve; neighbouring steps are averaged down to these
_MOST_IN_LEGEND = 10
_STYLE: Any = {
    **{"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "exp", "font.size": 10},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25},
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
}
# Title, and the metrics on the axes. Of several names, the first that a run logged is taken.
_CURVES = [
    ("Training reward", ("step",), ("reward",)),
    ("Held-out reward", ("step",), ("eval/reward",)),
    ("Reward against KL", ("kl",), ("reward",)),
    ("Reply length, in tokens", ("step",), ("completions/mean_length",)),
    ("Loss of supervised stages", ("step",), ("loss",)),
]


def colour(number: int) -> str:
    return matplotlib.colors.to_hex(matplotlib.colormaps["tab10"]((number - 1) % 10))


def curves(groups: Sequence[Group]) -> Iterator[tuple[str, str]]:
    """A title and a picture for each kind of curve that any run has. Every seed has a line."""
    for title, across, up in _CURVES:
        lines = [(group, _line(run, across, up)) for group in groups for run in group.runs]
        if not (lines := [(group, line) for group, line in lines if len(line) > 1]):
            continue
        with matplotlib.rc_context(_STYLE):
            axes = Figure((5, 3.2), layout="constrained").subplots()
            drawn = {g.number: axes.plot(*zip(*line, strict=True), color=colour(g.number), lw=1.3) for g, line in lines}
            axes.set_xlabel("step" if across == ("step",) else "KL from the starting model")
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=across == ("step",)))
            if len(drawn) <= _MOST_IN_LEGEND:
                handles, labels = [each[0] for each in drawn.values()], [f"#{number}" for number in drawn]
                axes.legend(handles, labels, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
            yield title, _svg(axes)


def front_pictures(fronts: Fronts) -> Iterator[tuple[str, str]]:
    """One for each pair of objectives."""
    for across, up in itertools.combinations(fronts.signs, 2):
        with matplotlib.rc_context(_STYLE):
            axes = Figure((7.5, 5), layout="constrained").subplots()
            for number, method in enumerate(fronts.methods, 1):
                _draw_method(axes, method, (across, up), colour(number), len(fronts.signs) == 2)
            if fronts.start:
                axes.plot(*(_mean(fronts.start[name]) for name in (across, up)), "k*", ms=12, label="before training")
            direction = {name: f"{'more' if sign > 0 else 'less'} is better" for name, sign in fronts.signs.items()}
            axes.set(xlabel=f"{_label(across)} ({direction[across]})", ylabel=f"{_label(up)} ({direction[up]})")
            if len(fronts.methods) <= _MOST_IN_LEGEND:
                axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
            yield f"{across} against {up}", _svg(axes)


def _draw_method(axes: Axes, method: Method, names: tuple[str, str], shade: str, joined: bool) -> None:
    def places(points: Sequence[Point]) -> list[list[float]]:
        return [[_mean(point.scores[name]) for point in points] for name in names]

    xerr, yerr = (
        [(p.scores[n]["high"] or _mean(p.scores[n])) - _mean(p.scores[n]) for p in method.points] for n in names
    )
    x, y = places(method.points)
    axes.errorbar(x, y, yerr, xerr, fmt="none", ecolor=shade, alpha=0.25, lw=1)
    axes.plot(x, y, "o", color=shade, mfc="white", ms=5)
    optimal = sorted((point for point in method.points if point.is_optimal), key=lambda p: _mean(p.scores[names[0]]))
    axes.plot(*places(optimal), "o-" if joined else "o", color=shade, ms=5, lw=1.5, label=_label(method.name))


def _mean(summary: Summary) -> float:
    return summary["mean"] or 0.0


def _label(text: str) -> str:
    return textwrap.shorten(inert(text), 60)


def _line(run: Run, across: Sequence[str], up: Sequence[str]) -> list[tuple[float, float]]:
    rows = run.metrics
    if up == ("loss",):
        rows = [row for row in rows if row.get("reward") is None]
    elif up == ("eval/reward",) and rows:
        ends = {"before": 0, "after": rows[-1]["step"]}
        known = [{"step": ends[m], up[0]: run.evaluation[m]["reward"]["mean"]} for m in ends if m in run.evaluation]
        rows = sorted([*rows, *known], key=lambda row: row["step"]) if ends["after"] else []
    x, y = (next((name for name in names if any(name in row for row in rows)), "") for names in (across, up))
    points = [(row[x], row[y]) for row in rows if row.get(x) is not None and row.get(y) is not None]
    size = max(
        -(-len(points) // _MOST_POINTS), 1 if x == "step" else len(points) // 10
    )  # KL is noisy from step to step
    bins = [points[start : start + size] for start in range(0, len(points), size or 1)]
    return [(statistics.fmean(p[0] for p in each), statistics.fmean(p[1] for p in each)) for each in bins]


def _svg(axes: Axes) -> str:
    text, figure = io.StringIO(), axes.get_figure(root=True)
    assert figure
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
