"""`exp report`: compare runs, on the terminal and in a page."""

import math
from collections.abc import Sequence
from pathlib import Path

from exp.cli.arguments import check_output_file
from exp.config.run_paths import owning_run
from exp.errors import Exit, UserError
from exp.launch.status import read_statuses, runs_under
from exp.report.page import render
from exp.report.runs import RunResults
from exp.report.standings import ANSWERS_CAPTION
from exp.report.tables import RunComparison, fronts_caption, fronts_table
from exp.runs.files import write_atomically, write_json
from exp.runs.terminal.console import new_console, print_labelled
from exp.runs.terminal.results import print_table
from exp.runs.terminal.text import inert

_SUFFIXES = {"--output": (".html", ".htm"), "--csv": (".csv",), "--json": (".json",)}


def main(
    runs: Sequence[Path],
    baseline: Path | None,
    output: Path,
    csv: Path | None,
    json: Path | None,
    reference: str | None,
) -> Exit:
    files = {option: file for option, file in zip(_SUFFIXES, (output, csv, json), strict=True) if file}
    for option, file in files.items():
        _check_output(option, file)
    if not (folders := runs_under(runs)):
        raise UserError(f"There are no runs in {', '.join(map(str, runs))}. `exp ls` lists them.")
    chosen = runs_under([baseline]) if baseline else [None]
    if len(chosen) != 1:
        raise UserError(f"--baseline {baseline} holds {len(chosen)} runs. Give one; its other seeds join it.")
    statuses = read_statuses(list(dict.fromkeys([*folders, *filter(None, chosen)])))
    read = [RunResults.read(folder, status) for folder, status in statuses.items()]
    report = RunComparison.of(read, chosen[0], _point(reference) if reference else None)
    _print(report)
    try:
        write_atomically(output, render(report))
        if csv:
            write_atomically(csv, report.as_csv())
        if json:
            write_json(json, report.as_json())
    except OSError as error:
        raise UserError(f"The report can't be written: {error}.") from None
    print(inert(f"Wrote {', '.join(map(str, files.values()))}"))
    return Exit.DONE


def _print(report: RunComparison) -> None:
    console = new_console()
    for title, table in report.further_tables():
        console.print(f"{title}:")
        print_table(console, table)
    for title, table, answers in report.scores_tables():
        console.print(f"{inert(title)}, with 95% intervals:")
        print_table(console, table)
        if answers:
            console.print(f"{ANSWERS_CAPTION}:")
            print_table(console, answers)
    for fronts in report.fronts:
        console.print(inert(fronts_caption(fronts)))
        print_table(console, fronts_table(fronts))
    for standing in report.standings():  # last, where a terminal leaves the eye
        console.print(f"{inert(standing.title)}:")
        print_table(console, standing.table)
        for group in standing.groups:
            notes = [*(("error", text) for text in group.errors), *(("warning", text) for text in group.warnings)]
            print_labelled(console, [(label, f"#{group.number}: {text}") for label, text in notes])
        console.print()
    print_labelled(console, [("warning", text) for text in report.warnings])
    print_labelled(console, [("result", text) for text in report.verdicts()])


def _check_output(option: str, file: Path) -> None:
    check_output_file(option, file, *_SUFFIXES[option])
    in_a_run = owning_run(file.resolve().parent)
    if option == "--json" and in_a_run and file.exists() and not _is_report(file):
        raise UserError(f"{option} {file} would replace a file of that run. Give another name.")


def _is_report(file: Path) -> bool:
    with file.open("rb") as data:
        return b'"baseline"' in data.read(20)


def _point(text: str) -> dict[str, float]:
    try:
        point = {name.strip(): float(value) for name, value in (part.split("=") for part in text.split(","))}
    except ValueError:
        point = {}
    if not (point and all(map(math.isfinite, point.values()))):
        raise UserError(f"--reference {text}: give a number for each reward, as in helpful=-1,harmless=-2.")
    return point
