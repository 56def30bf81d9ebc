"""What a finished run or sweep prints, read from its folder."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from exp.config.measures import TRAINED, Bound, measure_of, sign_of
from exp.config.run_paths import RUN_FILE
from exp.runs.compute import idle_shares, seconds_by_phase
from exp.runs.files import Row, read_rows
from exp.runs.folder import RunFolder, as_exported
from exp.runs.terminal.console import print_labelled
from exp.runs.terminal.text import command_for, duration, format_figure, format_share, inert, override
from exp.runs.warnings import evaluation_warnings, warnings_of

_MOMENTS = ("before", "after")


def format_summary(summary: Mapping[str, Any] | None) -> str:
    if not summary or summary["mean"] is None:
        return "-"
    mean, low, high = (format_figure(summary[key]) for key in ("mean", "low", "high"))
    return mean if summary["low"] is None else f"{mean} [{low}, {high}]"


def result_tables(evaluation: Row) -> list[tuple[str, Row]]:
    """What was evaluated, with its own `before` and `after`. A mix's rewards are shown by source alone."""
    moments = {moment: evaluation[moment] for moment in _MOMENTS if moment in evaluation}
    tables = [] if "sources" in moments["after"] else [("held-out prompts", evaluation)]
    for kind, prompts in (("sources", "held-out prompts of the source"), ("sets", "prompts of the set")):
        for name in moments["after"].get(kind, {}):
            tables.append((f"{prompts} {name}", {moment: each[kind][name] for moment, each in moments.items()}))
    return tables


def result_rows(evaluation: Row) -> list[list[str]]:
    """A header, the total, and each reward if there are several."""
    moments = [moment for moment in _MOMENTS if moment in evaluation]
    names = list(evaluation["after"]["rewards"])
    rows = [["", *(moments if len(moments) > 1 else ["score"])]]
    if names:
        rows.append(["reward", *(format_summary(evaluation[moment]["reward"]) for moment in moments)])
    for name in names if len(names) > 1 else []:
        rows.append([name, *(format_summary(evaluation[moment]["rewards"][name]) for moment in moments)])
    for name in _worth_showing([evaluation[moment].get("metrics", {}) for moment in moments]):
        rows.append([name, *(format_summary(evaluation[moment].get("metrics", {}).get(name)) for moment in moments)])
    return rows


def _answer_rows(evaluation: Row) -> list[list[str]]:
    """The accuracy on the prompts that call for each answer, and the share of all replies that gave it."""
    moments = [moment for moment in _MOMENTS if "answers" in evaluation.get(moment, {})]
    rows = [["answer", "prompts", *(moments if len(moments) > 1 else ["accuracy"]), "given"]]
    for answer, last in evaluation["after"]["answers"].items():
        scores = (format_summary(evaluation[moment]["answers"].get(answer)) for moment in moments)
        given = format_share(last["given"]) if last["given"] else "never"
        rows.append([_one_line(answer, 60), str(last["n"]), *scores, given])
    return rows


def _worth_showing(moments: Sequence[Row]) -> list[str]:
    """Not failures that never happened, nor a lone task's figures twice, nor more of a baseline than its reward."""
    last = moments[-1]
    return [
        name
        for name, summary in last.items()
        if not (name.endswith("failed") and not any(m.get(name, {}).get("mean") for m in moments))
        and not (name.split("/")[1:2] == ["kinds"] and name.count("/") == 2)  # of instruction, of which there are 25
        and summary != last.get(name.rpartition("/")[0])
        and (name.endswith("/reward") or name.count("/") < 2 or not name.startswith("env/"))
    ]


def _bound_lines(summary: Row) -> list[tuple[str, str]]:
    return [
        ("bound", f"{name} {describe_bound(bound)} is {bound['verdict']}: {format_summary(summary['rewards'][name])}")
        for name, bound in summary.get("bounds", {}).items()
    ]


def describe_bound(bound: Row) -> str:
    return Bound(bound["at_least"], bound["at_most"]).describe()


def _best_lines(folder: RunFolder) -> list[tuple[str, str]]:
    evaluation, last = folder.read_evaluation(), folder.read_record().steps
    if not (best := evaluation.get("best")):
        return []
    lead = f"step {best['step']}, by {best['measure']}"
    if best["step"] == last:
        return [("best", f"the last step, by {best['measure']}")]
    then, now = (format_summary(_measured(each, best["measure"])) for each in (best, evaluation["after"]))
    where = "It is final_model/, and `after` above." if best["is_exported"] else "export.weights=best would export it."
    return [("best", f"{lead}: {then}, against {now} at step {last}. {where}")]


def _measured(summary: Row, measure: str) -> Row | None:
    kind, _, name = measure.partition("/")
    found = summary.get(kind, {}).get(name) if name else summary.get(kind)
    return found["reward"] if found and kind == "sets" else found


def final_score(folder: RunFolder) -> float | None:
    """The exported model's held-out mean by `eval.measure`, turned so that more is better."""
    config = folder.read_config()
    measure = measure_of(config)
    summary = _measured(as_exported(folder.read_evaluation()).get("after", {}), measure)
    return None if not summary or summary["mean"] is None else float(sign_of(measure, config) * summary["mean"])


def _time_lines(folder: RunFolder) -> list[tuple[str, str]]:
    phases = seconds_by_phase(folder)
    if not (total := sum(phases.values())):
        return []
    shares = ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in phases.items())
    idle = ", ".join(f"{device} {share:.0%}" for device, share in idle_shares(folder).items())
    return [("time", f"{duration(total)}: {shares}"), *([("idle", f"in training steps: {idle}")] if idle else [])]


def _front_rows(front: Sequence[Row]) -> list[list[str]]:
    names = list(front[0]["preference"])
    rows = [["preference", *names]]
    for point in front:
        desired = {name: f", asked for {value:.2f}" for name, value in point.get("desired", {}).items()}
        scores = (format_summary(point["rewards"][name]) + desired.get(name, "") for name in names)
        rows.append([", ".join(f"{share:.2f}" for share in point["preference"].values()), *scores])
    return rows


def print_run(console: Console, folder: RunFolder) -> None:
    evaluation = as_exported(folder.read_evaluation())
    if "after" in evaluation:
        for prompts, results in result_tables(evaluation):
            console.print(f"\nMean over {results['after']['reward']['n']} {inert(prompts)}, with 95% interval:")
            print_table(console, result_rows(results))
            if "answers" in results["after"]:
                console.print("Accuracy for each answer, and the share of all replies that gave it:")
                print_table(console, _answer_rows(results))
        print_labelled(console, [*_bound_lines(evaluation["after"]), *_best_lines(folder)])
        if "front" in evaluation:
            print_table(console, _front_rows(evaluation["front"]))
        print_labelled(console, _sample(folder))
    print_labelled(console, [*_time_lines(folder), *(("warning", text) for text in evaluation_warnings(evaluation))])
    console.print("\nNext:")
    for command in _next_commands(folder):
        console.print(f"  {inert(command)}")


@dataclass(frozen=True)
class SweepJob:
    name: str
    overrides: Sequence[str]
    status: str
    evaluation: Row


def print_sweep(console: Console, sweep: Path, jobs: Sequence[SweepJob]) -> None:
    shared = set.intersection(*(set(job.overrides) for job in jobs))
    measures = {job.evaluation["best"]["measure"] for job in jobs if "best" in job.evaluation}
    measure = measures.pop() if len(measures) == 1 else TRAINED
    rows = [["job", "settings", "status", *_MOMENTS]]
    for job in jobs:
        scores = (format_summary(_measured(job.evaluation.get(moment, {}), measure)) for moment in _MOMENTS)
        rows.append([job.name, " ".join(o for o in job.overrides if o not in shared), job.status, *scores])
    console.print(f"\nSweep {inert(str(RunFolder(sweep)))}: held-out {inert(measure)}, with 95% interval")
    print_table(console, rows)
    for job in (job for job in jobs if job.status != "refused"):
        warnings = warnings_of(RunFolder(sweep / job.name), job.evaluation)
        print_labelled(console, [("warning", f"job {job.name}: {text}") for text in warnings])
    console.print(f"Next:\n  {command_for('report', RunFolder(sweep))}")
    console.print(f"  {inert(shlex.join(['tensorboard', '--logdir', str(RunFolder(sweep))]))}")


def sweep_jobs(sweep: Path) -> list[SweepJob]:
    paths = sorted((file.parent for file in sweep.glob(f"*/{RUN_FILE}")), key=lambda path: (len(path.name), path.name))
    records = [(folder, folder.read_record()) for folder in map(RunFolder, paths)]
    return [SweepJob(f.path.name, r.overrides, str(r.status), as_exported(f.read_evaluation())) for f, r in records]


def print_table(console: Console, rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for title in rows[0]:
        table.add_column(inert(title), overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(inert, row))
    console.print(table, soft_wrap=False)


def _sample(folder: RunFolder) -> list[tuple[str, str]]:
    """The first held-out prompt, not a chosen one."""
    labels = {"before": "before", "after": folder.exported_label()}
    firsts = {m: row for m, label in labels.items() if (row := next(read_rows(folder.evaluation_file(label)), None))}
    if "stop" not in firsts.get("after", {}):  # nothing was sampled
        return []
    prompt = firsts["after"]["prompt"]
    lines = [("prompt", prompt if isinstance(prompt, str) else prompt[-1]["content"])]
    lines += [(moment if len(firsts) > 1 else "reply", row["completion"]) for moment, row in firsts.items()]
    return [(label, _one_line(text)) for label, text in lines]


def _one_line(text: str, limit: int = 240) -> str:
    text = " ".join(text.split())
    return text if len(text) <= limit else text[:limit] + "..."


def _next_commands(folder: RunFolder) -> list[str]:
    again = shlex.join(["python", "-m", "exp.run", "--config-path", str(folder)])
    commands = [f"{shlex.join(['tensorboard', '--logdir', str(folder)])}  # curves and samples"]
    if folder.read_evaluation():
        commands.append(f"{command_for('report', folder)}  # a page; add runs to compare with")
    if folder.samples.exists() and folder.samples.stat().st_size:
        commands.append(f"{command_for('samples', folder)}  # the best and worst rollouts")
    model, data, reward = (
        shlex.quote(override(key, str(folder))) for key in ("model.path", "dataset.path", "reward.rm.path")
    )
    if folder.pairs.exists():
        commands.append(f"python -m exp.run algo=dpo dataset=file {data}  # or algo=reward_model")
    elif folder.demonstrations.exists():
        commands.append(f"python -m exp.run algo=sft dataset=file {data}  # with your model")
    elif (folder.final_model / "reward_usage.json").exists():
        commands.append(f"python -m exp.run algo=ppo {reward}  # with your model and dataset")
    elif folder.final_model.exists():
        sources = [f"--source={name}" for name in folder.read_evaluation().get("after", {}).get("sources", {})]
        commands.append(f"{shlex.join(['exp', 'generate', str(folder), *sources[:1]])} 'Your prompt'")
        if folder.samples.exists() and folder.samples.stat().st_size and folder.read_config_values()["reward"]:
            commands.append(f"{again} algo=eval {model} eval.temperature=0 name=greedy  # greedy score")
        commands.append(f"{again} seed={folder.read_config_values()['seed'] + 1}  # another seed")
    return commands
