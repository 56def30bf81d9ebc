"""A preemption may leave far less time than `launcher.grace_seconds`, and the job must requeue within it."""

import math
import re
import time
from collections.abc import Callable
from contextlib import suppress

from exp.launch.slurm.queue import SlurmError, call

_TIME_TO_REQUEUE = 15  # the part of the time left that a step or a save may not take
_ASK_EVERY = 10  # seconds. A preemption can come while the job is already stopping.


def time_to_save(left: float) -> float:
    return max(left - _TIME_TO_REQUEUE, left / 2)


class Preemption:
    """For a job that was told to stop."""

    def __init__(self, job_id: str, requeue: Callable[[], object]) -> None:
        self._job_id, self._requeue = job_id, requeue
        self._next_question, self._deadline = -math.inf, math.inf

    def leaves_no_time(self) -> bool:
        """With no grace time the job is requeued at once, and the save has the cluster's KillWait to itself."""
        if time.monotonic() > self._next_question:
            job = _show(self._job_id)
            self._next_question = math.inf if _grace(job) < math.inf else time.monotonic() + _ASK_EVERY
            if _is_cut_short(job):
                self._requeue()
            elif job.get("JobState") == "RUNNING" and _grace(job) < math.inf:
                left = min(_grace(job), int(job["EndTime"]) - time.time())
                self._deadline = time.monotonic() + time_to_save(left)
        return time.monotonic() > self._deadline


def was_cut_short(job_id: str) -> bool:
    """Whether a preemption ended the job before it could requeue. A later end was `scancel`'s, which must stand."""
    return _is_cut_short(_show(job_id))


def _is_cut_short(job: dict[str, str]) -> bool:
    return job.get("JobState") in ("COMPLETING", "PREEMPTED") and _grace(job) <= _TIME_TO_REQUEUE


def _grace(job: dict[str, str]) -> float:
    with suppress(KeyError, ValueError):
        return int(job["EndTime"]) - int(job["PreemptTime"])
    return math.inf


def _show(job_id: str) -> dict[str, str]:
    with suppress(SlurmError):
        shown = call("scontrol", "show", "job", job_id, tries=2)
        return dict(re.findall(r"\b(JobState|EndTime|PreemptTime)=(\S+)", shown))
    return {}
