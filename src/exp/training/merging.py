"""Merge a run's final adapter into its base, and say what the rounding did to it."""

from pathlib import Path

from exp.job import Job
from exp.models.export import merge_in_place
from exp.models.policy import PolicyLoader


def merge_if(wanted: bool, job: Job, staged: Path, policy: PolicyLoader) -> None:
    """`run.json` gets the figures, in place of those of an earlier export."""
    rounding = merge_in_place(staged, policy, job.config.export.merge_dtype) if wanted else None
    job.folder.update_record("running", merge=rounding and rounding.summary())
    if rounding and (rounded := rounding.describe()):
        job.say([("merged", rounded), ("", "export.merge_dtype=float32 adds none, at twice the size")])
