"""A training run from start to end: resume, evaluate, train, record, and save the result."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

from exp.config.run_paths import RUN_FILE
from exp.data.overlap import save_trained_questions
from exp.progress import made_progress
from exp.runs.compute import clock
from exp.runs.files import last_row, needing_room
from exp.runs.final_model import draft_of
from exp.runs.folder import RunFolder, describe_branch
from exp.runs.lineage import check_same_sources, source_steps
from exp.runs.metrics import scalars_of
from exp.runs.recorder import Recorder, add_to_last_row, keep_last_evaluation
from exp.runs.terminal.console import TrainingProgress
from exp.runs.terminal.results import format_summary
from exp.runs.trainer_defaults import save_trainer_defaults
from exp.tasks.scores import Evaluation
from exp.training.checkpointing import Checkpointing
from exp.training.divergence import DivergenceCheck
from exp.training.exporting import exporting, take_best_weights
from exp.training.stage import Stage


def train(stage: Stage, algorithm: str) -> None:
    job, trainer = stage.job, stage.trainer
    checkpointing = Checkpointing(stage)
    start = checkpointing.find_start()
    if start:
        check_same_sources(job.folder, job.config)
        branch = job.folder.read_record().branch_at(start.step)
        job.say([("branch", describe_branch(branch)) if branch else ("resume", f"from step {start.step}")])
    elif job.is_main:
        towers = {"frozen_towers": True} if stage.loader.is_multimodal else {}
        job.folder.update_record("running", source_steps=source_steps(job.config), **towers)
    if job.is_main:
        save_trainer_defaults(job.folder, trainer.args, job.config.trainer)
        with needing_room(job.folder):
            save_trained_questions(job.folder.path, job.config.model.path, stage.splits.train_questions)
    trainer.has_stopped = bool(stage.why_stop())
    log = RunLog(stage, start.step if start else 0, checkpointing.review)
    divergence = DivergenceCheck(trainer, job.folder)
    trainer.remove_callback(PrinterCallback)
    for callback in (divergence, log, checkpointing, *log.reporters):
        trainer.add_callback(callback)
    with log, checkpointing.explaining_failed_saves(), divergence.watching_gradients():
        trainer.train(resume_from_checkpoint=str(start.path) if start else None)
    with clock.during("saving"):
        _save_final_model(stage, algorithm)
        checkpointing.finish()


class RunLog(TrainerCallback):
    """Evaluates on every rank; on rank 0, writes down and shows what happens."""

    def __init__(self, stage: Stage, first_step: int, review: Callable[[int, Evaluation], None]) -> None:
        self._stage, self._job, self._first_step, self._review = stage, stage.job, first_step, review
        self._recorder: Recorder | None = None
        self._progress: TrainingProgress | None = None
        self.reporters = _take_reporters(stage.trainer)  # which must hear the last evaluation before they close
        self._throughput = Throughput()
        self._evaluated: dict[str, float | None] = {}  # joins this step's row of metrics
        self._latest: tuple[int, Evaluation] | None = None
        self._reward: float | None = None  # of the batch in use, which may serve several steps
        self._pause_step: int | None = None
        self._loss: float | None = None  # the latest that was logged

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        state.compute_steps(args, state.max_steps)  # a resumed state would keep the old intervals
        self._update_record(steps=state.max_steps)
        self._stage.begin(resumed=bool(self._first_step))
        self._pause_step = self._job.folder.read_record().step_to_pause_at(state.max_steps)
        branch = self._job.folder.read_record().branch_at(self._first_step)
        if not self._first_step or (branch and branch.evaluates_anew):
            self._record(state, self._evaluate(state, "before"))
        if branch and branch.evaluates_anew and self._latest:  # its start may stay its best step
            self._save(self._latest[1], f"step-{branch.step}")
        if (reason := self._stage.why_stop()) and self._first_step < state.max_steps:
            self._job.say([("stop", reason)])
        if self._job.is_main:
            self._progress = TrainingProgress(self._job.console, self._first_step, state.max_steps)
        self._throughput.start(state.num_input_tokens_seen)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        clock.enter("updating")
        self._throughput.begin_step()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._throughput.end_step()
        clock.enter("other")
        made_progress()
        self._open(state)
        step, (samples, reward) = state.global_step, self._stage.take_samples(state.global_step >= state.max_steps)
        if self._recorder and samples:
            self._recorder.samples(step, samples)
            self._reward = reward
        if self._progress and self._reward is not None:
            self._progress.update(step, "reward", self._reward)
        every = self._job.config.eval.every
        if every and step % every == 0 and step < state.max_steps:
            self._evaluated = self._evaluate(state, f"step-{step}")
        if (reason := self._stage.why_stop()) and self._stage.trainer.may_save():
            self._job.say([("stop", reason)])
            control.should_training_stop = True
        elif self._pause_step and self._pause_step <= step < state.max_steps and self._stage.trainer.may_save():
            self._pause(state)
        control.should_log |= bool(self._evaluated) or step >= state.max_steps or control.should_training_stop
        if not control.should_log:  # or else the step's own loss is about to come
            self._show_loss(step)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Any) -> None:
        logs = event["logs"]
        if self._recorder and "loss" in logs:  # the closing summary has none
            self._loss, speed = logs["loss"], self._throughput.take(state.num_input_tokens_seen)
            self._recorder.metrics(state.global_step, {"reward": self._reward, **logs, **speed, **self._evaluated})
            self._show_loss(state.global_step)
        self._evaluated = {}

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._close_progress()
        self._record(state, self._evaluate(state, "after"))
        if self._job.is_main and self._latest:
            with needing_room(f"The results of {self._job.folder}"):
                self._stage.conclude(*self._latest)
                if state.global_step < state.max_steps:
                    self._job.folder.update_record("running", steps=state.global_step)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close_progress()
        if self._recorder:
            self._recorder.close(self._job.stop.ending_by(kind))

    def _show_loss(self, step: int) -> None:
        if self._progress and self._reward is None:
            self._progress.update(step, "loss", self._loss)

    def _pause(self, state: TrainerState) -> None:
        """The run's own measures don't hear of this evaluation, so that it goes on as if it had never paused."""
        self._evaluated = self._evaluated or self._evaluate(state, f"step-{state.global_step}", reviewed=False)
        self._job.stop.pauses = True
        self._update_record(paused_step=state.global_step)

    def _open(self, state: TrainerState) -> None:
        """This rewinds the logs, so it waits until there is something to write. A failed resume then costs nothing."""
        if self._recorder or not self._job.is_main:
            return
        folder = self._job.folder
        with needing_room(f"The logs of {folder}"):
            last_step = self._first_step if self._stage.trainer.has_stopped else state.max_steps
            keep_last_evaluation(folder, self._first_step, last_step)
            self._recorder = Recorder(folder, self._first_step, self._job.warn, self._job.config.tracker)
            _add_kept_evaluation(folder, self._first_step)

    def _evaluate(self, state: TrainerState, label: str, reviewed: bool = True) -> dict[str, float | None]:
        step = state.global_step
        is_new = not (self._latest and self._latest[0] == step)  # a run that stops early has just been evaluated
        with clock.during("evaluating"):
            evaluation = self._latest[1] if self._latest and not is_new else self._stage.evaluate(state)
        self._latest = step, evaluation
        self._open(state)
        self._save(evaluation, label)
        if label != "after":
            # Where no reward is involved, the first metric is what people look for.
            name, summary = ("", evaluation.reward) if evaluation.rewards else next(iter(evaluation.metrics.items()))
            self._job.say([("eval", f"{name} {format_summary(summary)} at step {state.global_step}".lstrip())])
            parts = [*evaluation.sources.items(), *evaluation.sets.items()]
            self._job.say([("", f"{part}: {format_summary(result.reward)}") for part, result in parts])
        if is_new and reviewed:
            self._review(step, evaluation)
            _report_evaluation(self._stage.trainer, self.reporters, evaluation.scalars())
        return evaluation.scalars()

    def _save(self, evaluation: Evaluation, label: str) -> None:
        file = self._job.folder.evaluation_file(label)
        save = partial(evaluation.save, self._job.folder, label, self._stage.splits.fingerprint)
        if self._recorder and label == "after":  # the run's result, which resuming makes again
            with needing_room(file):
                save()
        elif self._recorder:
            self._recorder.backlog.write(file, save)

    def _update_record(self, **fields: Any) -> None:
        if self._job.is_main:
            with needing_room(f"{self._job.folder}/{RUN_FILE}"):
                self._job.folder.update_record("running", **fields)

    def _record(self, state: TrainerState, values: Mapping[str, float | None]) -> None:
        if self._recorder:
            self._recorder.evaluation(state.global_step, values)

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


def _save_final_model(stage: Stage, algorithm: str) -> None:
    job, policy, trainer = stage.job, stage.loader, stage.trainer
    if not job.is_main:
        trainer.save_model(str(draft_of(job.folder.final_model)))  # all ranks take part in gathering sharded weights
        return
    with exporting(job, policy, algorithm) as draft:
        trainer.save_model(str(draft))
        take_best_weights(job, draft, trainer.state.global_step)
        made_progress()
        stage.describe_use(draft)


def _add_kept_evaluation(folder: RunFolder, step: int) -> None:
    """Once the logs are rewound to `step`, its row gets the scores, as that of any evaluated step has."""
    summary = folder.read_evaluation().get("earlier", {}).get(str(step))
    if summary and last_row(folder.metrics).get("step") == step:
        add_to_last_row(folder, step, scalars_of(summary, "eval/"))


def _take_reporters(trainer: Trainer) -> list[TrainerCallback]:
    """Remove the callbacks of `trainer.report_to` from the trainer, for the caller to add again after its own."""
    taken = map(trainer.pop_callback, get_reporting_integration_callbacks(trainer.args.report_to))
    return [reporter for reporter in taken if reporter is not None]


def _report_evaluation(
    trainer: Trainer, reporters: Sequence[TrainerCallback], scores: Mapping[str, float | None]
) -> None:
    """They hear of our evaluations only if we tell them, and know one by the prefix `eval_`."""
    logs = {name.replace("eval/", "eval_", 1): score for name, score in scores.items() if score is not None}
    for reporter in reporters:
        reporter.on_log(trainer.args, trainer.state, trainer.control, logs=logs, model=trainer.model)
