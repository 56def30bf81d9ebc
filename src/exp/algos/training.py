"""A training run from start to end: resume, evaluate, train, record, and save the result."""

import shutil
import time
from collections.abc import Mapping
from typing import Any

from transformers import PrinterCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from exp.algos.task import Task
from exp.algos.trl_bridge.online import OnlineTrainer
from exp.models import export
from exp.report.model_card import model_card
from exp.report.results import format_summary
from exp.report.terminal import TrainingProgress
from exp.runs.checkpoints import latest_checkpoint, seal, unsealed
from exp.runs.recorder import Recorder


def train(trainer: OnlineTrainer, algorithm: str) -> None:
    task, job = trainer.task, trainer.task.job
    checkpoint = latest_checkpoint(job.folder.checkpoints)
    if job.is_main:
        for partial in unsealed(job.folder.checkpoints):
            job.note(f"{partial.name} was not saved to the end, and is discarded")
            shutil.rmtree(partial)
    if checkpoint:
        job.say([("resume", f"from step {checkpoint.step}")])
        trainer.restore(checkpoint.state)
    log = RunLog(trainer, task, checkpoint.step if checkpoint else 0)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(log)
    trainer.add_callback(Checkpointing(trainer, task))
    try:
        trainer.train(resume_from_checkpoint=str(checkpoint.path) if checkpoint else None)
    finally:
        log.close()
    _save_final_model(trainer, task, algorithm)


class RunLog(TrainerCallback):
    """Evaluates on every rank; on rank 0, writes down and shows what happens."""

    def __init__(self, trainer: OnlineTrainer, task: Task, first_step: int) -> None:
        self._trainer, self._task, self._first_step = trainer, task, first_step
        self._recorder = Recorder(task.job.folder, first_step) if task.job.is_main else None
        self._progress: TrainingProgress | None = None
        self._throughput = Throughput()
        self._evaluated: dict[str, float | None] = {}  # joins this step's row of metrics
        self._reward: float | None = None  # of the batch in use, which may serve several steps

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        state.compute_steps(args, state.max_steps)  # a resumed state would keep the old intervals
        if not self._first_step:
            self._plot(state, self._evaluate(state, "before"))
        if self._recorder:
            self._progress = TrainingProgress(self._task.job.console, self._first_step, state.max_steps)
        self._throughput.start(state.num_input_tokens_seen)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._throughput.begin_step()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._throughput.end_step()
        step, samples = state.global_step, self._trainer.take_samples()
        if self._recorder and samples:
            self._recorder.samples(step, samples)
            totals = [total for row in samples if (total := self._task.rewards.total(row["rewards"])) is not None]
            self._reward = sum(totals) / len(totals)
        if self._progress:
            self._progress.update(step, self._reward)
        every = self._task.job.config.eval.every
        if every and step % every == 0 and step < state.max_steps:
            self._evaluated = self._evaluate(state, f"step-{step}")
        control.should_log |= bool(self._evaluated) or step >= state.max_steps

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Any) -> None:
        logs = event["logs"]
        if self._recorder and "loss" in logs:  # the closing summary has none
            speed = self._throughput.take(state.num_input_tokens_seen)
            self._recorder.metrics(state.global_step, {"reward": self._reward, **logs, **speed, **self._evaluated})
        self._evaluated = {}

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._close_progress()
        self._plot(state, self._evaluate(state, "after"))

    def close(self) -> None:
        self._close_progress()
        if self._recorder:
            self._recorder.close()

    def _evaluate(self, state: TrainerState, label: str) -> dict[str, float | None]:
        with self._trainer.whole_policy() as policy:
            evaluation = self._task.evaluate(policy, state, label)
        if label != "after":
            self._task.job.say([("eval", f"{format_summary(evaluation.reward)} at step {state.global_step}")])
        return evaluation.scalars()

    def _plot(self, state: TrainerState, values: Mapping[str, float | None]) -> None:
        if self._recorder:
            self._recorder.plot(state.global_step, values)

    def _close_progress(self) -> None:
        if self._progress:
            self._progress.close()
            self._progress = None


class Throughput:
    """Prompt and completion tokens per second of training, evaluation and saving left out."""

    def __init__(self) -> None:
        self._tokens = self._steps = 0
        self._seconds = self._step_began = 0.0

    def start(self, tokens_seen: int) -> None:
        self._tokens, self._seconds, self._steps = tokens_seen, 0.0, 0

    def begin_step(self) -> None:
        self._step_began = time.perf_counter()

    def end_step(self) -> None:
        self._seconds += time.perf_counter() - self._step_began
        self._steps += 1

    def take(self, tokens_seen: int) -> dict[str, float]:
        tokens, seconds, steps = tokens_seen - self._tokens, self._seconds, self._steps
        self.start(tokens_seen)
        return {"tokens_per_second": tokens / seconds, "time/step": seconds / steps}


class Checkpointing(TrainerCallback):
    """Puts a save off until the sampled batch is used up: completions are not saved, so only there is resume exact."""

    def __init__(self, trainer: OnlineTrainer, task: Task) -> None:
        self._trainer, self._job = trainer, task.job
        self._due = False

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._due |= control.should_save
        control.should_save = self._due and self._trainer.between_generations()
        self._due &= not control.should_save

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._trainer.accelerator.wait_for_everyone()
        if self._job.is_main:
            seal(self._job.folder.checkpoints, state.global_step, self._trainer.resume_state())


def _save_final_model(trainer: OnlineTrainer, task: Task, algorithm: str) -> None:
    job, policy = task.job, task.policy
    staged = job.folder.checkpoints / "final"
    if job.is_main:
        shutil.rmtree(staged, ignore_errors=True)
    trainer.save_model(str(staged))  # on every rank, to gather sharded weights
    if not job.is_main:
        return
    adapter = export.saves_adapter(policy, job.config.export)
    if job.config.model.lora and not adapter:
        export.merge_in_place(staged, policy)
    card = model_card(job.folder, job.config.model.path, algorithm, adapter)
    (staged / "README.md").write_text(card, encoding="utf-8")
    export.publish(staged, job.folder.final_model)
    export.push(job.folder.final_model, job.config.export)
