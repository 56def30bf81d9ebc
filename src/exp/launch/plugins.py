"""Refuse the ways of combining Hydra's own launchers and sweepers with ours that would go silently wrong."""

from hydra.conf import HydraConf
from hydra.types import RunMode

from exp.errors import UserError


def check_plugins(hydra: HydraConf, launcher: str | None, search: str | None = None) -> None:
    choices = hydra.runtime.choices
    if search and hydra.mode != RunMode.MULTIRUN:
        raise UserError(f"search={search} chooses among the jobs of a sweep. Add -m, and the values to choose from.")
    if search and (theirs := next((g for g in ("hydra/launcher", "hydra/sweeper") if choices[g] != "basic"), None)):
        raise UserError(f"search={search} starts and picks the jobs itself. Remove {theirs}={choices[theirs]}.")
    if choices["hydra/launcher"] != "basic":
        theirs = f"hydra/launcher={choices['hydra/launcher']}"
        if hydra.mode != RunMode.MULTIRUN:
            raise UserError(f"Without -m, Hydra ignores {theirs} and runs here. Add -m, or use launcher=slurm.")
        if launcher == "slurm":
            raise UserError(f"{theirs} and launcher=slurm would each submit the job. Use one of them.")
        if max(hydra.launcher.get("nodes", 1), hydra.launcher.get("tasks_per_node", 1)) > 1:
            raise UserError(
                f"{theirs} must start one task, which starts the ranks. For more nodes, use launcher=slurm."
            )
    if launcher == "slurm" and choices["hydra/sweeper"] != "basic":
        raise UserError(
            f"hydra/sweeper={choices['hydra/sweeper']} needs each job's result, and launcher=slurm only submits. "
            "Use hydra/launcher=submitit_slurm."
        )
