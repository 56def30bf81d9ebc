"""What any trainer needs to be evaluated, and for a resumed run to equal an uninterrupted one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerState
from trl import SyncRefModelCallback

from exp.models.export import save_stop_tokens
from exp.models.sharding import gather_by_layer, gathered, gathered_model, local_shard
from exp.runs.record import Branch

_SETTINGS = ("initial_lr", "weight_decay", "betas", "eps")  # of an optimizer's group
_LONGEST_HISTORY = 1000  # rows that Trainer keeps in memory and in every checkpoint; metrics.jsonl has all


class Resumable(Trainer):
    # Trainer keeps these two as well, but starts them anew when it resumes.
    _loss_sum: Any = 0.0
    _logged_step = 0
    _resumed_step = 0
    has_stopped = False  # early, before the checkpoint that it resumes from

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.add_callback(_GatheringByLayer(self))

    @property
    def unlogged(self) -> dict[str, list[float]]:
        """The metrics since the last log."""
        raise NotImplementedError

    @property
    def unlogged_loss(self) -> Tensor | float:
        """This rank's sum since the last log."""
        return self._loss_sum

    def add_callback(self, callback: Any) -> None:
        if type(callback) is SyncRefModelCallback:  # TRL's own trainers add one too
            callback = ReferenceSync(callback.ref_model, callback.accelerator)
        super().add_callback(callback)

    def may_save(self) -> bool:
        """Whether a checkpoint made after this step would hold all that the next step depends on."""
        return True

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs, and Trainer doesn't save. A subclass adds its own."""
        return {
            "not_yet_logged": (dict(self.unlogged), float(self._loss_sum), self._logged_step),
            "reference": [shard.cpu() for shard in self._moving_reference()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        metrics, self._loss_sum, self._logged_step = state["not_yet_logged"]
        self.unlogged.update(metrics)
        for shard, saved in zip(self._moving_reference(), state["reference"], strict=True):
            shard.copy_(saved)

    def create_scheduler(self, *arguments: Any, **options: Any) -> Any:
        scheduler = super().create_scheduler(*arguments, **options)
        self._as_configured = [
            {"lr": group.get("initial_lr", group["lr"])} | {key: group[key] for key in _SETTINGS if key in group}
            for group in self.optimizer.param_groups
        ]
        return scheduler

    def take_new_settings(self, branch: Branch) -> None:
        """Another run's checkpoint has just been loaded, and with it that run's settings. A subclass adds its own."""
        if not branch.changes("trainer"):
            return
        scheduler = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)
        rates = [settings["lr"] for settings in self._as_configured]
        if isinstance(scheduler, LambdaLR):
            scheduler.base_lrs = rates
            rates = [
                rate * shape(scheduler.last_epoch) for rate, shape in zip(rates, scheduler.lr_lambdas, strict=True)
            ]
            scheduler.get_last_lr()[:] = rates
        elif not branch.changes("trainer.learning_rate", "trainer.critic_learning_rate"):
            rates = [group["lr"] for group in self.optimizer.param_groups]  # which a plateau may have lowered
        for group, settings, rate in zip(self.optimizer.param_groups, self._as_configured, rates, strict=True):
            group.update(settings, lr=rate)

    def save_files(self, checkpoint: Path) -> None:
        """State that is the same on all ranks, and so is saved once. Called on every rank."""

    def load_files(self, checkpoint: Path) -> None:
        """Called on every rank."""

    @contextmanager
    def whole_policy(self) -> Iterator[PreTrainedModel]:
        """The policy without its distributed wrapper, and with its weights gathered."""
        with gathered_model(self.model, self.model_wrapped):
            yield self.model

    def count_loss(self, loss: Tensor) -> Tensor:
        """Add a loss to the sum that the next log averages."""
        self._loss_sum = self._loss_sum + loss.detach().float()
        return loss

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if "loss" in logs:
            sums = self.accelerator.gather(torch.tensor([float(self._loss_sum)], device=self.args.device))
            logs["loss"] = sums.mean().item() / (self.state.global_step - self._logged_step)
            self._loss_sum, self._logged_step = 0.0, self.state.global_step
        super().log(logs, start_time)
        del self.state.log_history[:-_LONGEST_HISTORY]

    def train(self, resume_from_checkpoint: str | None = None, **options: Any) -> Any:
        if resume_from_checkpoint:
            saved = TrainerState.load_from_json(Path(resume_from_checkpoint, "trainer_state.json"))
            self._resumed_step = self._logged_step = saved.global_step
        return super().train(resume_from_checkpoint, **options)

    def set_initial_training_values(self, *arguments: Any) -> tuple[Any, ...]:
        epochs, *others, steps = super().set_initial_training_values(*arguments)
        is_over = self.has_stopped or self._resumed_step >= steps
        return 0 if is_over else epochs, *others, steps  # else it would take one step more

    def save_model(self, output_dir: str, *arguments: Any, **options: Any) -> None:
        super().save_model(output_dir, *arguments, **options)
        if self.args.should_save:
            save_stop_tokens(self.model, Path(output_dir))

    def _moving_reference(self) -> list[Tensor]:
        """This rank's part of a reference that follows the policy. One that stays put is loaded anew."""
        weights = self.ref_model.parameters() if getattr(self.args, "sync_ref_model", False) else ()
        return [local_shard(weight) for weight in weights]


class _GatheringByLayer(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Trainer makes the policy's engine in `train`, and TRL's trainers make their reference's."""
        for wrapped in (self._trainer.model_wrapped, getattr(self._trainer, "ref_model", None)):
            gather_by_layer(wrapped)


class ReferenceSync(SyncRefModelCallback):
    """`trainer.sync_ref_model` moves the reference toward the policy. TRL's callback would gather both whole models."""

    @staticmethod
    def sync_target_model(model: nn.Module, target_model: nn.Module, alpha: float) -> None:
        for target, source in zip(target_model.parameters(), model.parameters(), strict=True):
            with gathered([source]), gathered([target], modifier_rank=0):
                target.data.mul_(1.0 - alpha).add_(source.data, alpha=alpha)
