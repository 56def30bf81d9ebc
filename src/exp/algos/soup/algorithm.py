"""Evaluate the averages of some models over a grid of preferences, or save the one for a preference."""

import shutil
from dataclasses import replace
from pathlib import Path

from accelerate import PartialState
from pydantic import PositiveInt
from transformers import PreTrainedModel

from exp.algos.evaluate import Evaluate, record_evaluation
from exp.algos.soup.ingredients import check_order, read_ingredients, run_of
from exp.algos.soup.mixing import SavedModel, mix
from exp.config.measures import Preference, several_objectives
from exp.config.schema import AbsolutePath, RunConfig
from exp.data.splits import HoldOut
from exp.errors import UserError
from exp.job import Job, Trial
from exp.models.policy import PolicyLoader
from exp.runs.compute import clock, device_seconds
from exp.runs.files import needing_room
from exp.tasks.front import evaluate_front, evaluation_at, front_size, main_preference, sample_at
from exp.tasks.normalization import normalize_rewards
from exp.tasks.scores import Evaluation
from exp.tasks.task import Task
from exp.training.estimates.needs import Needs
from exp.training.exporting import exporting


class Soup(Evaluate):
    """It averages models by the shares of a preference (Ramé et al., 2023), and only reads them.

    Adapters are averaged as the changes that they make to the weights, which gives an adapter whose rank is the sum of
    theirs. Whole models are averaged in float32, one tensor at a time. Adapters of the embeddings, and those of
    Qwen3-MoE, Qwen3-Next and Mixtral, must first be merged with `exp resume RUN export.merge=true`.

    Args:
        runs: A run or model folder for each reward whose weight is not 0, in the rewards' order. All must have been
            trained from `model.path`, and be either all adapters or all whole models.
    """

    name = "soup"
    may_take_fewer_prompts = True

    def __init__(
        self,
        runs: list[AbsolutePath],
        fast: bool = True,
        max_rows: PositiveInt | None = None,
        token_budget: PositiveInt | None = None,
    ) -> None:
        super().__init__(fast, max_rows, token_budget)
        self._paths = runs

    def hold_out(self, config: RunConfig) -> HoldOut:
        return True  # its ingredients were trained on the rest

    def complete(self, config: RunConfig) -> RunConfig:
        several_objectives(config, "algo=soup")
        check_order(self._paths, config)
        if config.preference is None and (config.export.merge or config.export.hub_id):
            raise UserError("export.* needs a soup to save. Choose one, such as preference=0.5.")
        return super().complete(config)

    def run(self, job: Job) -> None:
        models, task = read_ingredients(self._paths, job.config), self.load_task(job)
        if job.is_main:
            self._record_ingredients(job, models)
        clock.enter("evaluating")
        before = self._evaluate_base(task)
        kind = "adapters, as their changes to the weights" if models[0].is_adapter else "models, tensor by tensor"
        job.say([("soup", f"averages {len(models)} {kind}")])
        for path in (path for path in self._paths if not (models[0].is_adapter or run_of(path))):
            job.note(f"{path} is not from a run, so only its shapes show that it started from model.path")
        after = evaluate_front(task, lambda preference: sample_at(task, _load(task, models, preference), preference))
        record_evaluation(task, before=before, after=after)
        clock.enter("saving")
        if job.is_main:
            _export_if_chosen(task, models)

    def rehearse(self, job: Job, trial: Trial) -> Needs:
        runs = [run for path in self._paths if (run := run_of(path)) and not run.read_record().is_finished]
        if runs and job.config.launcher.after:
            job.note(f"the models are checked when the job starts, since {runs[0]} has yet to finish")
        else:
            read_ingredients(self._paths, job.config)
        return super().rehearse(job, trial)

    def evaluations(self, config: RunConfig, is_steered: bool) -> int:
        return 1 + front_size(config)

    def _record_ingredients(self, job: Job, models: list[SavedModel]) -> None:
        stamps = [model.stamp for model in models]
        if job.folder.unfinished_front.exists() and job.folder.read_record().ingredients != stamps:
            job.note("a model has changed since the last attempt, so all preferences are evaluated anew")
            job.folder.unfinished_front.unlink()
        spent = {k: v for path in self._paths if (run := run_of(path)) for k, v in device_seconds(run).items()}
        job.folder.update_record("running", ingredients=stamps, inherited_device_seconds=spent)

    def _evaluate_base(self, task: Task) -> Evaluation:
        base = task.load_for_sampling()
        folders = (task.job.folder, *filter(None, map(run_of, self._paths)))
        normalize_rewards(task, base, next((folder.path for folder in folders if folder.normalization.exists()), None))
        return evaluation_at(task, sample_at(task, base, main_preference(task)))


def _scratch_model(job: Job) -> Path:
    return job.folder.checkpoints / ".soup-being-evaluated"


def _load(task: Task, models: list[SavedModel], preference: Preference) -> PreTrainedModel:
    job, ranks = task.job, PartialState()
    if job.is_main:
        with needing_room(_scratch_model(job)):
            mix(models, list(preference.values()), _scratch_model(job))
    ranks.wait_for_everyone()
    config = job.config.model.model_copy(update={"path": str(_scratch_model(job)), "revision": None})
    return replace(task, policy=PolicyLoader(config, job.config.hardware, job.device)).load_whole()


def _export_if_chosen(task: Task, models: list[SavedModel]) -> None:
    job = task.job
    shutil.rmtree(_scratch_model(job), ignore_errors=True)
    if job.config.preference is None:
        return
    with exporting(job, task.policy, "Rewarded Soups") as draft:
        mix(models, list(main_preference(task).values()), draft)
        task.save_prompting(draft)
