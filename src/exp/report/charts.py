"""The page's pictures, as SVG."""

import io
import itertools
import statistics
import textwrap
import warnings
from collections import Counter, deque
from collections.abc import Container, Iterator, Sequence
from typing import Any, get_args

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from exp.report.fronts import Fronts, Method, Point
from exp.report.groups import SeedGroup
from exp.report.runs import RunResults
from exp.runs.compute import Phase
from exp.runs.files import Row
from exp.runs.terminal.text import inert
from exp.tasks.intervals import Summary

_MOST_POINTS = 60  # on a curve; neighbouring steps are averaged down to these
_MOST_IN_LEGEND = 10
_STEPS_FOR_KL = 3
_STYLE: Any = {
    **{"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "exp", "font.size": 10},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25},
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
}
_HELD_OUT = "eval/reward"
Curves = dict[str, tuple[str, str]]  # by title, the metrics on the axes
_CURVES: Curves = {
    "Training reward": ("step", "reward"),
    "Held-out reward": ("step", _HELD_OUT),
    "Reward against KL": ("kl", "reward"),
    "Reply length, in tokens": ("step", "completions/mean_length"),
    "Loss of supervised stages": ("step", "loss"),
}


def colour(number: int) -> str:
    return matplotlib.colors.to_hex(matplotlib.colormaps["tab10"]((number - 1) % 10))


def curves(groups: Sequence[SeedGroup]) -> Iterator[tuple[str, str]]:
    """A title and a picture for each kind of curve that any run has. Every seed has a line."""
    runs = [run for group in groups for run in group.runs]
    kinds = _CURVES | _curves_of_parts([part for run in runs for part in run.parts])
    kinds |= {f"Multiplier of {n}": ("step", f"rewards/{n}/multiplier") for run in runs for n in run.rewards}
    folders = {str(run.folder.path) for run in runs}
    by_run = [(group, run, _lines(run, kinds, folders)) for group in groups for run in group.runs]
    for title, (across, _) in kinds.items():
        if not (lines := [(group, run, each[title]) for group, run, each in by_run if len(each[title]) > 1]):
            continue
        with matplotlib.rc_context(_STYLE):
            axes = Figure((5, 3.2), layout="constrained").subplots()
            drawn = {
                group.number: axes.plot(*zip(*line, strict=True), color=colour(group.number), lw=1.3)
                for group, _, line in lines
            }
            for step in {run.branch.step for _, run, _ in lines if run.branch and across == "step"}:
                axes.axvline(step, color="grey", ls=":", lw=1)
            axes.set_xlabel("step" if across == "step" else "KL from the starting model")
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=across == "step"))
            if len(groups) > 1 and len(drawn) <= _MOST_IN_LEGEND:
                handles, labels = [each[0] for each in drawn.values()], [f"#{number}" for number in drawn]
                axes.legend(handles, labels, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
            yield title, _svg(axes)


def time_profile(groups: Sequence[SeedGroup]) -> Iterator[tuple[str, str]]:
    """A bar for each group, with the mean of its runs."""
    timed = ((group, [run.phases for run in group.scored or group.runs if len(run.phases) > 1]) for group in groups)
    if not (runs := {_with_idle_share(group): seeds for group, seeds in timed if seeds}):
        return
    with matplotlib.rc_context(_STYLE):
        axes = Figure((10, 1.4 + 0.3 * len(runs)), layout="constrained").subplots()
        left = np.zeros(len(runs))
        for phase, shade in zip(get_args(Phase), matplotlib.colormaps["Set2"](range(8)), strict=False):
            minutes = np.array([np.mean([one.get(phase, 0) for one in seeds]) for seeds in runs.values()]) / 60
            axes.barh(list(runs), minutes, left=left, color=shade, label=phase)
            left += minutes
        axes.set(xlabel="minutes", ylim=(len(runs) - 0.5, -0.5))
        axes.grid(False)
        axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=7)
        yield "Where the time went", _svg(axes)


def _with_idle_share(group: SeedGroup) -> str:
    idle = dict(group.runs[0].idle)
    samplers = f", samplers {idle.pop('samplers'):.0%}" if "samplers" in idle else ""
    shares = dict.fromkeys(f"{share:.0%}" for share in (min(idle.values()), max(idle.values()))) if idle else {}
    return f"#{group.number}" + (f" (idle {' to '.join(shares)}{samplers})" if shares else "")


def measures_against_kl(groups: Sequence[SeedGroup]) -> Iterator[tuple[str, str]]:
    """The trained reward beside each other measure, both on held-out prompts. Where they part, the reward is gamed."""
    runs = [(group, run, _evaluations_by_kl(run)) for group in groups for run in group.runs]
    for name, metric in {name: metric for _, run, _ in runs for name, metric in _other_measures(run).items()}.items():
        lines = [(group, [row for row in rows if row.get(metric) is not None]) for group, _, rows in runs]
        # Each axis is scaled to its data, so two evaluations would only ever draw the diagonals.
        if not (lines := [(group, rows) for group, rows in lines if len(rows) > 2]):
            continue
        with matplotlib.rc_context(_STYLE):
            axes = Figure((5, 3.2), layout="constrained").subplots()
            right = axes.twinx()
            for group, rows in lines:
                style: Any = {"color": colour(group.number), "lw": 1.3, "ms": 3}
                axes.plot([row["kl"] for row in rows], [row[_HELD_OUT] for row in rows], "o-", **style)
                right.plot([row["kl"] for row in rows], [row[metric] for row in rows], "s--", **style)
            axes.set(xlabel="KL from the starting model", ylabel="trained reward (solid)")
            right.set_ylabel(f"{_label(name)} (dashed)")
            right.grid(False)
            right.spines.right.set_visible(True)
            yield f"Held-out reward and {name} against KL", _svg(axes)


def _other_measures(run: RunResults) -> dict[str, str]:
    rewards = {name: f"eval/rewards/{name}" for name in run.rewards if len(run.rewards) > 1}
    weighted = [name for name, reward in run.rewards.items() if reward["weight"]]
    sets = {f"the set {part[5:]}": f"eval/{part}/reward" for part in run.parts if part.startswith("sets/")}
    others = {name: metric for name, metric in rewards.items() if [name] != weighted and not run.routes}
    return others | sets | {"similarity of replies": "eval/similarity"}


def _evaluations_by_kl(run: RunResults) -> list[Row]:
    """Each with the mean KL of the latest few steps, since one batch's is noisy."""
    recent: deque[float] = deque(maxlen=_STEPS_FOR_KL)
    rows = []
    for row in run.metrics_with_evaluations():
        if row.get("kl") is not None:
            recent.append(row["kl"])
        if row.get(_HELD_OUT) is not None and (recent or not row["step"]):
            rows.append({**row, "kl": statistics.fmean(recent or [0])})
    return rows


def _curves_of_parts(parts: Sequence[str]) -> Curves:
    kinds = {}
    for part in parts:
        kind, _, name = part.partition("/")
        if kind == "sources":
            kinds[f"Training reward of {name}"] = ("step", f"{part}/reward")
        kinds[f"Held-out reward of {name}" if kind == "sources" else f"The set {name}"] = (
            "step",
            f"eval/{part}/reward",
        )
    return kinds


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

    xerr, yerr = (np.transpose([_margins(point.scores[name]) for point in method.points]) for name in names)
    x, y = places(method.points)
    axes.errorbar(x, y, yerr, xerr, fmt="none", ecolor=shade, alpha=0.25, lw=1)
    axes.plot(x, y, "o", color=shade, mfc="white", ms=5)
    optimal = sorted((point for point in method.points if point.is_optimal), key=lambda p: _mean(p.scores[names[0]]))
    axes.plot(*places(optimal), "o-" if joined else "o", color=shade, ms=5, lw=1.5, label=_label(method.name))


def _mean(summary: Summary) -> float:
    return summary["mean"] or 0.0


def _margins(summary: Summary) -> tuple[float, float]:
    low, mean, high = summary["low"], _mean(summary), summary["high"]
    return (0, 0) if low is None or high is None else (max(0, mean - low), max(0, high - mean))


def _label(text: str) -> str:
    return textwrap.shorten(inert(text), 60)


def _lines(run: RunResults, kinds: Curves, folders: Container[str]) -> dict[str, list[tuple[float, float]]]:
    """By title. One pass over the log counts the points, and another averages them, so that it is never held."""
    first_step = run.branch.step if run.branch and run.branch.trunk in folders else 0  # the trunk draws the rest
    counts = Counter(title for title, _, _ in _points(run, kinds, first_step))
    sizes = {  # KL is noisy from step to step
        title: max(-(-count // _MOST_POINTS), 1 if kinds[title][0] == "step" else count // 10)
        for title, count in counts.items()
    }
    bins: dict[str, list[tuple[float, float, int]]] = {title: [] for title in kinds}  # two sums and their count
    for title, x, y in _points(run, kinds, first_step):
        is_open = bins[title] and bins[title][-1][2] < sizes.get(title, 1)
        xs, ys, count = bins[title].pop() if is_open else (0, 0, 0)
        bins[title].append((xs + x, ys + y, count + 1))
    return {title: [(xs / count, ys / count) for xs, ys, count in each] for title, each in bins.items()}


def _points(run: RunResults, kinds: Curves, first_step: int) -> Iterator[tuple[str, float, float]]:
    """After `first_step`, each curve beginning with its last point up to there."""
    leaving: dict[str, tuple[str, float, float]] = {}
    for row in run.metrics_with_evaluations():
        for title, (across, up) in kinds.items():
            is_on_policy_loss = up == "loss" and row.get("reward") is not None
            if row.get(across) is not None and row.get(up) is not None and not is_on_policy_loss:
                point = title, row[across], row[up]
                if first_step and row["step"] <= first_step:
                    leaving[title] = point
                else:
                    yield from filter(None, [leaving.pop(title, None), point])


def _svg(axes: Axes) -> str:
    text, figure = io.StringIO(), axes.get_figure(root=True)
    assert figure
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
