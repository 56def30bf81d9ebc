"""Successive halving (Jamieson and Talwalkar, 2016). `search.json` has each round's ranking, so the search resumes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from exp.config.flat import is_under
from exp.config.measures import TRAINED, bounds_of, measure_of, sign_of
from exp.config.open_settings import LENGTH
from exp.config.run_paths import SEARCH_FILE
from exp.config.schema import RunConfig
from exp.errors import Exit, UserError
from exp.launch.search.rounds import (
    Round,
    SearchJob,
    by_setting,
    checked_configs,
    has_diverged,
    has_reached,
    plan_rounds,
    run_round,
)
from exp.report.groups import align_scales, paired_difference, score
from exp.report.runs import SAMPLING, TOTAL, RunResults
from exp.runs.checkpoints import paused_step
from exp.runs.compute import device_seconds, seconds_by_phase
from exp.runs.files import Row, read_json, write_json
from exp.runs.folder import RunFolder
from exp.runs.terminal.console import new_console, print_labelled
from exp.runs.terminal.results import format_summary, print_table
from exp.runs.terminal.text import command_for, duration, inert, print_error
from exp.tasks.intervals import Summary, direction

# Narrower than Role.EVALUATION: jobs may be prompted differently, or draw another number of samples.
_OF_THE_TASK = ("env", "trainer.generation_kwargs")
_OF_THE_PROMPT = re.compile(r".*\.(system_prompt|system_role|template|format)")  # which is the policy's to be given


@dataclass(frozen=True)
class Ranking:
    """What a search ranks its settings by, whether it can, and how they stand."""

    measure: str  # reward, rewards/NAME or sets/NAME
    sign: int  # -1 where less is better

    @classmethod
    def of(cls, config: RunConfig) -> "Ranking":
        measure = TRAINED if config.dataset.rules.searches_by_trained_reward else measure_of(config)
        return cls(measure, sign_of(measure, config))

    @property
    def title(self) -> str:
        kind, _, name = self.measure.partition("/")
        return f"the set {name}" if kind == "sets" else f"held-out {name or kind}"

    def check(self, configs: Mapping[RunFolder, RunConfig]) -> None:
        """Refuses what the report won't compare, and what it compares only with a warning, which nobody would read."""
        if any(self.of(config) != self for config in configs.values()):
            raise UserError("All jobs of a search need the same eval.measure, pulled the same way. Give it one value.")
        planned = [RunResults.planned(folder, config.model_dump(mode="json")) for folder, config in configs.items()]
        first, *others = self._measured(planned)
        for other in others:
            if key := first.unlike(other, self._name) or self._unlike_conditions(first, other):
                remedy = f"Set {key} to one value" if key.startswith("eval.") else "Give it one value"
                raise UserError(
                    f"search=halving ranks jobs by {self.title}, whose meaning changes with {key}. {remedy}, rank by "
                    "a reward or a named set that stays the same (eval.measure), or sweep without search."
                )

    def standings(self, runs: Mapping[str, Sequence[RunResults]], configs: Mapping[str, RunConfig]) -> list[Row]:
        """A row for each setting, best first. One is `tied` if the first is not clearly ahead of it."""
        missed = {setting: _missed(configs[setting], own) for setting, own in runs.items()}  # on each run's own scale
        align_scales([run for own in runs.values() for run in own])
        scores = {setting: score(self._measured(own), self._name) for setting, own in runs.items()}
        rows: list[Row] = [
            {"setting": setting, "reward": summary, "missed": missed[setting], "tied": False}
            for setting, summary in scores.items()
            if summary["n"]
        ]
        rows.sort(key=lambda row: (bool(row["missed"]), -self.sign * row["reward"]["mean"]))
        for row in (row for row in rows[1:] if bool(row["missed"]) == bool(rows[0]["missed"])):
            row["tied"] = direction(self.lead(runs[rows[0]["setting"]], runs[row["setting"]])) <= 0
        return rows

    def lead(self, runs: Sequence[RunResults], others: Sequence[RunResults]) -> Summary:
        """Positive where `runs` are better."""
        more, less = (runs, others) if self.sign > 0 else (others, runs)
        return paired_difference(self._measured(more), self._measured(less), self._name)

    @property
    def _name(self) -> str:
        return self.measure.removeprefix("rewards/") if self.measure.startswith("rewards/") else TOTAL

    def _measured(self, runs: Sequence[RunResults]) -> list[RunResults]:
        return [run.parts.get(self.measure, run) for run in runs]

    def _unlike_conditions(self, run: RunResults, other: RunResults) -> str | None:
        """Other prompts, another environment or another way to sample."""
        kind, _, name = self.measure.partition("/")
        data = f"eval.sets.{name}" if kind == "sets" else "dataset"
        watched = (data, *_OF_THE_TASK, *(f"eval.{key}" for key in SAMPLING))
        keys = (key for key in run.settings | other.settings if run.settings.get(key) != other.settings.get(key))
        return next((key for key in keys if is_under(key, watched) and not _OF_THE_PROMPT.fullmatch(key)), None)


def _missed(config: RunConfig, runs: Sequence[RunResults]) -> list[str]:
    """The bounds that are clearly missed, since a higher reward may then have come from gaming it."""
    return [name for name, bound in bounds_of(config).items() if bound.verdict_on(score(runs, name)) == "missed"]


class Halving:
    def __init__(self, sweep: Path, jobs: Sequence[SearchJob]) -> None:
        self._configs = checked_configs(jobs)
        self._ranking = Ranking.of(self._configs[jobs[0].folder])
        self._ranking.check(self._configs)
        self._sweep, self._jobs, self._settings = sweep, jobs, by_setting(jobs)
        self._rounds = plan_rounds(len(self._settings), factor := jobs[0].config.search.factor)
        names = {setting: [job.folder.path.name for job in own] for setting, own in self._settings.items()}
        lengths = [[job.config.trainer.get(key.removeprefix("trainer.")) for key in LENGTH] for job in jobs]
        search = {"factor": factor, "jobs": names, "lengths": lengths}
        self._state = read_json(sweep / SEARCH_FILE) or {**search, "rounds": []}
        if any(self._state.get(key) != value for key, value in search.items()):
            raise UserError(
                f"{RunFolder(sweep)} holds a search with other jobs, steps or factor. Give another run_dir, or train "
                "one job for longer with exp resume on its own folder."
            )

    def describe(self) -> None:
        rounds = ", then ".join(f"{each.settings} settings to {each.share:.0%}" for each in self._rounds)
        print_labelled(new_console(), [("search", f"{rounds} of their steps, by {self._ranking.title}")])

    def run(self) -> Exit:
        self._save()
        self.describe()
        try:
            for number, planned in enumerate(self._rounds):
                if number == len(self._state["rounds"]) and (status := self._play(number, planned)):
                    print_error(f"The search can't rank its jobs yet. To go on: {self._resume_command}")
                    return status
                self._conclude_round(number)
        except KeyboardInterrupt:
            print_error(f"To go on with the search: {self._resume_command}")
            raise
        return self._announce()

    @property
    def _resume_command(self) -> str:
        return command_for("resume", RunFolder(self._sweep))

    def _save(self) -> None:
        write_json(self._sweep / SEARCH_FILE, self._state)

    def _contenders(self, number: int) -> list[str]:
        if not number:
            return list(self._settings)
        ranked = [row["setting"] for row in self._state["rounds"][number - 1] if row["reward"]]
        return ranked[: self._rounds[number].settings]

    def _play(self, number: int, planned: Round) -> Exit:
        """A job that diverges, or fails twice, puts its setting out. One failure may be the machine's fault."""
        jobs = [job for setting in self._contenders(number) for job in self._settings[setting]]
        had_failed = [job for job in jobs if _has_failed(job.folder)]
        if jobs:
            run_round(jobs, planned.share, self._sweep)
        out = [job for job in jobs if has_diverged(job.folder) or (job in had_failed and _has_failed(job.folder))]
        if behind := [job for job in jobs if job not in out and not has_reached(job.folder, planned.share)]:
            return Exit.FAILED if any(_has_failed(job.folder) for job in behind) else Exit.INTERRUPTED
        ranking = self._standings(self._contenders(number), out)
        if number == 0:
            self._state["full_device_seconds"] = sum(_seconds_to_finish(job.folder) for job in jobs)
        self._state["rounds"].append(ranking)
        self._save()
        return Exit.DONE

    def _standings(self, settings: Sequence[str], out: Sequence[SearchJob]) -> list[Row]:
        """Settings that are out, or that have no score, come last."""
        firsts = {setting: self._settings[setting][0].folder for setting in settings}
        runs = {each: self._runs(each) for each in settings if not any(job in out for job in self._settings[each])}
        rows = self._ranking.standings(runs, {setting: self._configs[folder] for setting, folder in firsts.items()})
        ranked = {row["setting"] for row in rows}
        rows += [{"setting": s, "reward": None, "missed": [], "tied": False} for s in settings if s not in ranked]
        steps = {setting: paused_step(folder) or folder.read_record().steps for setting, folder in firsts.items()}
        return [{**row, "step": steps[row["setting"]]} for row in rows]

    def _runs(self, setting: str) -> list[RunResults]:
        return [RunResults.read(job.folder, "") for job in self._settings[setting]]

    def _conclude_round(self, number: int) -> None:
        is_last = number + 1 == len(self._rounds)
        going_on = [] if is_last else self._contenders(number + 1)
        table = [["jobs", "setting", "step", self._ranking.title, ""]]
        for row in self._state["rounds"][number]:
            setting = row["setting"]
            fate = "failed" if not row["reward"] else "" if is_last else "goes on" if setting in going_on else "stops"
            fate += f" (misses its bound on {', '.join(row['missed'])})" if row["missed"] else ""
            fate += " (not clearly behind the first)" if row.get("tied") and fate != "goes on" else ""
            step = str(row["step"]) if row["reward"] else "-"
            table.append([",".join(self._state["jobs"][setting]), setting, step, format_summary(row["reward"]), fate])
            for job in self._settings[setting] if setting not in going_on else ():
                if step_reached := paused_step(job.folder):
                    job.folder.update_record("interrupted", stopped_by_search=step_reached)
        new_console().print(f"\nRound {number + 1} of {len(self._rounds)}, with 95% intervals:")
        print_table(new_console(), table)

    def _announce(self) -> Exit:
        if not (finalists := [row for row in self._state["rounds"][-1] if row["reward"]]):
            print_error("The search has no winner, since no setting ran to its end.")
            return Exit.FAILED
        spent = sum(device_seconds(job.folder).get(str(job.folder.path), 0) for job in self._jobs)
        self._state |= {**self._result(finalists), "device_seconds": spent}
        self._save()
        lines = self._result_lines([row["setting"] for row in finalists])
        full = self._state["full_device_seconds"]
        balance = f"saved about {duration(full - spent)}" if full >= spent else f"lost about {duration(spent - full)}"
        lines.append(("time", f"{duration(spent)} of device time; {balance} against the full sweep's {duration(full)}"))
        print_labelled(new_console(), lines)
        print(inert(f"Next:\n  {command_for('report', RunFolder(self._sweep))}"))
        return Exit.DONE

    def _result(self, finalists: Sequence[Row]) -> Row:
        runs = [self._runs(row["setting"]) for row in finalists]
        align_scales([run for own in runs for run in own])
        first, lead = finalists[0]["setting"], self._ranking.lead(*runs) if runs[1:] else None
        tied = [first, *others] if (others := [row["setting"] for row in finalists if row.get("tied")]) else []
        is_won = not tied or self._configs[self._jobs[0].folder].dataset.rules.searches_by_trained_reward
        return {"measure": self._ranking.measure, "winner": first if is_won else None, "tied": tied, "lead": lead}

    def _result_lines(self, finalists: Sequence[str]) -> list[tuple[str, str]]:
        tied, lead = self._state["tied"], self._state["lead"]
        places = [f"{s}, in {', '.join(str(job.folder) for job in self._settings[s])}" for s in tied or finalists[:1]]
        lines = [("tied" if tied else "winner", place) for place in places]
        if lead:
            advice = ". That is no clear lead. More held-out prompts or seeds may show one." if tied else ""
            lines.append(("lead", f"{format_summary(lead)} over {finalists[1]}, paired{advice}"))
        return lines


def _has_failed(folder: RunFolder) -> bool:
    return folder.read_record().status == "failed"


def _seconds_to_finish(folder: RunFolder) -> float:
    """After the first round, a job has loaded once and evaluated twice, as a whole run does. Only steps remain."""
    phases, spent = seconds_by_phase(folder), device_seconds(folder).get(str(folder.path), 0)
    if not (spent and (step := paused_step(folder))):
        return spent
    record = folder.read_record()
    first = record.branch.step if record.branch else 0
    in_steps = sum(phases.get(name, 0) for name in ("sampling", "tools", "rewards", "updating")) / sum(phases.values())
    return float(spent * (1 + in_steps * ((record.steps or step) - step) / (step - first)))
