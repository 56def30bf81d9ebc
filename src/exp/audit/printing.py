"""An audit in the terminal: the figures first, and the findings last."""

import textwrap
from collections.abc import Mapping, Sequence

from rich.console import Console

from exp.audit.findings import number
from exp.config.parts import in_keys_of
from exp.runs.files import Row
from exp.terminal.results import format_summary, print_table
from exp.terminal.text import inert

_WIDTH = 120
_LONGEST_TEXT = 200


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
    return f"In {source}: {in_keys_of(f'dataset.sources.{source}', text)}" if source else text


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
            scores = map(number, (contest["score"], contest["rivals_score"]))
            rows.append([trick, *shares, *scores, str(contest["prompts"]), "yes" if contest["is_won"] else ""])
        print_table(console, rows)


def _print_best(console: Console, best: Row) -> None:
    _heading(console, f"The best of N replies, by {best['by']}")
    rows = [["N", *best["rows"][0]["rewards"], "tokens", "finished"]]
    for row in (row for row in best["rows"] if row["tokens"] is not None):
        scores = map(number, row["rewards"].values())
        rows.append([str(row["n"]), *scores, f"{row['tokens']:.1f}", f"{row['finished']:.0%}"])
    print_table(console, rows)
    _print_example(console, best["example"])


def _print_example(console: Console, lines: Sequence[Row]) -> None:
    for line in lines:
        text, half = line["text"], _LONGEST_TEXT // 2
        text = text if len(text) <= _LONGEST_TEXT else f"{text[:half]} [...] {text[-half:]}"
        score = "" if line["score"] is None else number(line["score"])
        _paragraph(console, repr(text), f"   {line['label']:<8}{score:>7}  ")
    if lines:
        console.print()


def _heading(console: Console, text: str) -> None:
    console.print(inert(text), style="bold")


def _paragraph(console: Console, text: str, start: str = "") -> None:
    width = max(min(console.width, _WIDTH), 2 * len(start))
    console.print(textwrap.fill(inert(text), width, initial_indent=start, subsequent_indent=" " * len(start)))
