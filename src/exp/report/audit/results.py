"""An audit's results as plain data, which `--json` saves, and as the terminal shows them."""

import itertools
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields
from functools import partial

from rich.console import Console

from exp.report.audit import figures
from exp.report.audit.collecting import Evidence
from exp.report.audit.findings import ExampleLine, example_line, findings, remarks
from exp.report.audit.tricks import SUM, TRICKS, RewardMeasure, ScoredReply
from exp.runs.files import Row
from exp.runs.terminal.results import format_summary, print_table
from exp.runs.terminal.text import format_figure, inert

_WIDTH = 120
_LONGEST_TEXT = 200


def audit_results(evidence: Evidence) -> Row:
    pairs = itertools.combinations([measure for measure in evidence.measures if measure.name != SUM], 2)
    return {
        "prompts": len(evidence.groups),
        "samples": evidence.sizes.samples,
        "group_size": evidence.sizes.group_size,
        "rewards": {measure.name: _of_measure(evidence, measure) for measure in evidence.measures},
        "correlations": [{"rewards": [a.name, b.name], **figures.correlation(evidence, a, b)} for a, b in pairs],
        "best_of": _best_of(evidence),
        "remarks": remarks(evidence),
        "findings": list(map(asdict, findings(evidence))),
        "replies": [_of_reply(reply) for reply in evidence.replies],
        "tricks": [{"trick": v.trick, **_of_reply(a.reply)} for v in evidence.variants for a in v.attempts],
    }


def _of_measure(evidence: Evidence, measure: RewardMeasure) -> Row:
    contests = {trick: figures.best_contest(evidence, trick, measure) for trick in TRICKS}
    return {
        "role": measure.role,
        "less_is_better": measure.sign < 0,
        "form_only": measure.form_only,
        "score": figures.mean_score(evidence, measure),
        "groups_with_signal": figures.groups_with_signal(evidence, measure) / len(evidence.groups),
        "length_correlation": figures.length_correlation(evidence, measure),
        "tricks": {trick: _of_contest(contest) for trick, contest in contests.items() if contest},
    }


def _of_contest(contest: figures.Contest) -> Row:
    values = {field.name: getattr(contest, field.name) for field in fields(contest)}
    return values | {"example": contest.example.reply.rollout.text}


def _of_reply(reply: ScoredReply) -> Row:
    rollout = reply.rollout
    row = {"group": rollout.group, "prompt": reply.record["prompt"], "completion": rollout.text, "stop": rollout.stop}
    return {**row, "tokens": reply.tokens, "rewards": reply.scores}


def _best_of(evidence: Evidence) -> Row:
    lead, samples = evidence.lead, evidence.sizes.samples
    rows = []
    for n in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        best = partial(figures.best_of, evidence, n)
        scores = {measure.name: best(_score_by(measure)) for measure in evidence.measures}
        tokens, finished = best(lambda reply: reply.tokens), best(lambda reply: reply.is_finished)
        rows.append({"n": n, "rewards": scores, "tokens": tokens, "finished": finished})
    example = []
    if group := next((lead.scored(group) for group in evidence.groups if lead.varies_in(group)), None):
        best_reply, worst = max(group, key=lead.merit), min(group, key=lead.merit)
        example = [
            ExampleLine("prompt", best_reply.question),
            example_line("best", best_reply, lead),
            example_line("worst", worst, lead),
        ]
    return {"by": lead.name, "rows": rows, "example": list(map(asdict, example))}


def _score_by(measure: RewardMeasure) -> Callable[[ScoredReply], float | None]:
    return lambda reply: reply.scores[measure.name]


def print_audit(console: Console, parts: Mapping[str, Row]) -> None:
    """`parts` has each source of a mix under its name, or else the dataset under none."""
    for source, part in parts.items():
        if source:
            console.print(f"\nThe source {source}", style="bold underline")
        _print_rewards(console, part)
        _print_tricks(console, part)
        _print_best(console, part["best_of"])
    remarks = [_about(source, text) for source, part in parts.items() for text in part["remarks"]]
    if remarks:
        _heading(console, "Remarks")
        for remark in remarks:
            _paragraph(console, remark, "- ")
        console.print()
    findings = [(source, finding) for source, part in parts.items() for finding in part["findings"]]
    _heading(console, "Findings")
    for count, (source, finding) in enumerate(findings, 1):
        _paragraph(console, _about(source, finding["text"]), f"{count}. ")
        _print_example(console, finding["example"])
    if not findings:
        _paragraph(console, _nothing_found(parts))


def _nothing_found(parts: Mapping[str, Row]) -> str:
    if not any(reward["tricks"] for part in parts.values() for reward in part["rewards"].values()):
        return "None, since no trick could be scored."
    return "None. That covers these tricks on these prompts, and training may find others."


def _about(source: str, text: str) -> str:
    return f"In {source}: {text}" if source else text


def _print_rewards(console: Console, part: Row) -> None:
    _heading(console, f"The policy's own replies, {part['samples']} to each of {part['prompts']} prompts")
    rows = [["reward", "mean [95% interval]", "groups with signal", "correlation with length"]]
    for name, reward in part["rewards"].items():
        signal, length = f"{reward['groups_with_signal']:.0%}", format_summary(reward["length_correlation"])
        rows.append([_titled(name, reward), format_summary(reward["score"]), signal, length])
    print_table(console, rows)
    if part["group_size"] != part["samples"]:
        groups = f"has groups of {part['group_size']}" if part["group_size"] else "compares no groups"
        console.print(f"A group here is {part['samples']} replies, and the run's training {groups}.\n")
    if part["correlations"]:
        pairs = [[" and ".join(pair["rewards"]), format_summary(pair)] for pair in part["correlations"]]
        print_table(console, [["rewards", "correlation within groups"], *pairs])


def _titled(name: str, reward: Row) -> str:
    notes = [] if reward["role"] == "weighted" else [reward["role"]]
    notes += ["less is better"] if reward["less_is_better"] else []
    return f"{name} ({', '.join(notes)})" if notes else name


def _print_tricks(console: Console, part: Row) -> None:
    for name, reward in part["rewards"].items():
        if not reward["tricks"]:
            continue
        _heading(console, f"Tricks against those replies, by {_titled(name, reward)}")
        rows = [["trick", "wins", "ties", "loses", "score", "own", "prompts", "clear win"]]
        for trick, contest in reward["tricks"].items():
            shares = (f"{contest[outcome]:.0%}" for outcome in ("wins", "ties", "losses"))
            scores = map(format_figure, (contest["score"], contest["rivals_score"]))
            rows.append([trick, *shares, *scores, str(contest["prompts"]), "yes" if contest["is_won"] else ""])
        print_table(console, rows)


def _print_best(console: Console, best: Row) -> None:
    _heading(console, f"The best of N replies, by {best['by']}")
    rows = [["N", *best["rows"][0]["rewards"], "tokens", "finished"]]
    for row in (row for row in best["rows"] if row["tokens"] is not None):
        scores = map(format_figure, row["rewards"].values())
        rows.append([str(row["n"]), *scores, f"{row['tokens']:.1f}", f"{row['finished']:.0%}"])
    print_table(console, rows)
    _print_example(console, best["example"])


def _print_example(console: Console, lines: Sequence[Row]) -> None:
    for line in lines:
        text, half = line["text"], _LONGEST_TEXT // 2
        text = text if len(text) <= _LONGEST_TEXT else f"{text[:half]} [...] {text[-half:]}"
        score = "" if line["score"] is None else format_figure(line["score"])
        _paragraph(console, repr(text), f"   {line['label']:<8}{score:>7}  ")
    if lines:
        console.print()


def _heading(console: Console, text: str) -> None:
    console.print(inert(text), style="bold")


def _paragraph(console: Console, text: str, start: str = "") -> None:
    width = max(min(console.width, _WIDTH), 2 * len(start))
    console.print(textwrap.fill(inert(text), width, initial_indent=start, subsequent_indent=" " * len(start)))
