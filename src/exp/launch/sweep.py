"""`-m`: the jobs of a sweep, each in a numbered folder under the sweep's."""

import math
from collections.abc import Callable
from pathlib import Path

from exp.config.schema import RunConfig
from exp.errors import Exit, UserError
from exp.launch.hardware import under_torchrun
from exp.launch.job import Invocation, print_error, run_job
from exp.report.results import SweepJob, override, print_sweep, sweep_jobs
from exp.report.terminal import inert, new_console
from exp.runs.folder import RunFolder, new_folder
from exp.runs.outcome import Outcome, record_outcome


class Sweep:
    def __init__(self) -> None:
        self.folder: Path | None = None
        self._jobs: list[SweepJob] = []
        self._exits: list[Exit] = []

    def choose_folder(self, run_dir: str | None, output_root: str, name: str | None) -> str:
        """Hydra asks again for every job, and the first answer stands."""
        if under_torchrun():
            raise UserError("-m starts torchrun itself for each job. Run it as: python -m exp.run -m ...")
        if self.folder is None and run_dir is None:
            self.folder = new_folder(Path(str(output_root)), str(name or "sweep"))
        elif self.folder is None:
            folder = Path(str(run_dir)).expanduser().resolve()
            if (folder / "run.json").exists():
                raise UserError(f"run_dir={run_dir} is a single run. With -m, give a folder for the sweep.")
            self.folder = folder
        return str(self.folder)

    def run(self, make_config: Callable[[], RunConfig], path: Path, invocation: Invocation) -> float:
        """Run one job, and return its held-out reward for the sweeper: NaN if it failed, so that the sweep goes on."""
        folder, self.folder = RunFolder(path), path.parent
        new_console().print(f"\nJob {path.name}: {inert(' '.join(invocation.overrides))}", style="bold")
        try:
            _, outcome = run_job(make_config().model_copy(update={"run_dir": path}), invocation)
        except UserError as error:
            outcome = Outcome.of(error)
            print_error(f"Error: {error}")
            if not folder.config_file.exists():  # otherwise the record belongs to an earlier run
                folder.update_record("failed", overrides=list(invocation.overrides))
                record_outcome(folder, outcome)
        self._exits.append(outcome.exit)
        evaluation = folder.read_evaluation() if outcome.exit != Exit.BAD_INPUT else {}
        self._jobs.append(SweepJob(path.name, invocation.overrides, outcome.status, evaluation))
        if outcome.exit == Exit.INTERRUPTED:
            print_error(f"To go on, repeat the command with {override('run_dir', str(RunFolder(path.parent)))}")
            raise KeyboardInterrupt
        mean = evaluation.get("after", {}).get("reward", {}).get("mean")
        return math.nan if outcome.exit != Exit.DONE or mean is None else float(mean)

    def conclude(self) -> Exit:
        if self.folder is None or not (jobs := self._jobs or sweep_jobs(self.folder)):
            return Exit.DONE
        print_sweep(new_console(), self.folder, jobs)
        if self._exits:
            failures = set(self._exits) - {Exit.DONE}
        else:  # a launcher plugin ran the jobs in other processes
            failures = {Exit.FAILED for job in jobs if job.status != "finished"}
        return min(failures, default=Exit.DONE)
