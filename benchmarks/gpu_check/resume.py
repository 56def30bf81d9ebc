"""A run's last step, done again by `exp resume` in a new process from the checkpoint before it.

Both attempts start from one checkpoint, so a GPU's kernels that add in no fixed order can only change that step.
"""

import shutil

from benchmarks.gpu_check.check import Check
from benchmarks.gpu_check.runs import adapter, command, common_settings, distance, train
from benchmarks.gpu_check.shapes import saved_model
from exp.runs.files import read_rows, rows_from
from exp.runs.folder import RunFolder

_SAVED, _LAST = 3, 4
_LARGEST_DIFFERENCE = 0.1  # as a share of the step's update


def run(check: Check, *overrides: str) -> None:
    settings = [f"trainer.max_steps={_LAST}", f"trainer.save_steps={_SAVED}", *overrides]
    whole = train(check, common_settings(check, saved_model(check, mean_reply_length=24), settings))
    resumed = _as_if_killed(whole, RunFolder(check.folder / "resumed"))
    printed = command("exp", ["resume", str(resumed.path)], resumed)
    check.require(f"from step {_SAVED}" in printed, f"The run did not go on from step {_SAVED}.")

    start, end = adapter(whole.checkpoints / f"checkpoint-{_SAVED}"), adapter(whole.final_model)
    difference = distance(adapter(resumed.final_model), end) / distance(end, start)
    # The random model's tokens mostly decode to nothing, so it is their rewards and number that tell replies apart.
    same_samples = _replies(resumed) == _replies(whole)
    exact = same_samples and difference == 0
    summary = "bit for bit the same" if exact else f"the weights differ by {difference:.2%} of the step's update"
    check.record(summary=summary, exact=exact, same_samples=same_samples, difference=difference)
    check.require(same_samples, "The resumed step sampled other replies.")
    deterministic = check.device == "cpu" or "trainer.full_determinism=true" in overrides
    allowed = 0 if deterministic else _LARGEST_DIFFERENCE
    check.require(difference <= allowed, f"The weights may differ by {allowed:.0%} of the step's update.")


def _as_if_killed(run: RunFolder, copy: RunFolder) -> RunFolder:
    shutil.copytree(run.path, copy.path, ignore=shutil.ignore_patterns(f"checkpoint-{_LAST}", run.final_model.name))
    copy.update_record("running")
    return copy


def _replies(run: RunFolder) -> list[object]:
    return [*read_rows(run.samples), *(row["num_tokens"] for row in rows_from(run.metrics, 1))]
