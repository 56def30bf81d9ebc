"""Held-out accuracy after equal training time: `python -m benchmarks.dynamic_sampling SECONDS KEY=VALUE...`.

It is an ordinary run, which ends with the step that is nearest to that time. Loading and evaluating are not counted.
"""

import sys
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from exp.algos.grpo import GRPO
from exp.job import Job
from exp.run import main

TASK = (
    *("experiment=gym_grpo_small", "trainer.max_completion_length=3", "trainer.learning_rate=5e-4", "trainer.beta=0"),
    *("trainer.max_steps=1000", "trainer.save_strategy=no"),
)


def _clock() -> float:
    """Wall time, less what this thread has spent waiting for a core that other programs had."""
    return time.perf_counter() - int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


class Stopwatch(TrainerCallback):
    def __init__(self, seconds: float) -> None:
        self._seconds, self._spent, self._began = seconds, 0.0, 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = _clock()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._spent += _clock() - self._began
        if self._spent + self._spent / state.global_step / 2 >= self._seconds:
            print(f"{state.global_step} steps in {self._spent:.1f} s")
            state.max_steps, control.should_training_stop = state.global_step, True


class TimedGRPO(GRPO):
    def build_trainer(self, job: Job) -> Any:
        trainer = super().build_trainer(job)
        trainer.add_callback(Stopwatch(float(sys.argv[1])))
        return trainer


if __name__ == "__main__":
    sys.exit(main([*TASK, "algo._target_=benchmarks.dynamic_sampling.TimedGRPO", *sys.argv[2:]]))
