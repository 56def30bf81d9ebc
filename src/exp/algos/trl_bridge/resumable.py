"""What any of TRL's trainers needs to be evaluated, and for a resumed run to equal an uninterrupted one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer
from trl.models.utils import add_hooks, remove_hooks

from exp.models.export import save_stop_tokens


class Resumable(Trainer):
    def may_save(self) -> bool:
        """Whether a checkpoint made after this step would hold all that the next step depends on."""
        return True

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs, and Trainer doesn't save. A subclass adds its own."""
        return {
            "not_yet_logged": (dict(self._metrics["train"]), self._tr_loss.item(), self._globalstep_last_logged),
            "reference": [shard.cpu() for shard in self._moving_reference()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        metrics, loss, self._globalstep_last_logged = state["not_yet_logged"]
        self._metrics["train"].update(metrics)
        self._tr_loss.fill_(loss)
        for shard, saved in zip(self._moving_reference(), state["reference"], strict=True):
            shard.copy_(saved)

    @contextmanager
    def whole_policy(self, gather: bool = True) -> Iterator[PreTrainedModel]:
        """The policy without its distributed wrapper, and under ZeRO-3 with its weights gathered."""
        if not (gather and getattr(self.accelerator.state.deepspeed_plugin, "zero_stage", 0) == 3):
            yield self.model
            return
        import deepspeed

        with deepspeed.zero.GatheredParameters(self.model.parameters()):
            remove_hooks(self.model_wrapped)
            yield self.model
            add_hooks(self.model_wrapped)

    def drop_reference_adapter(self) -> None:
        """TRL copies the adapter, but ours starts at zero: the base model says the same."""
        if "ref" in getattr(self.model, "peft_config", ()):
            self.model.delete_adapter("ref")

    def _moving_reference(self) -> list[torch.Tensor]:
        """This rank's part of a reference that follows the policy. One that stays put is loaded anew."""
        weights = self.ref_model.parameters() if getattr(self.args, "sync_ref_model", False) else ()
        return [getattr(weight, "ds_tensor", weight).data for weight in weights]

    def _save(self, output_dir: str, state_dict: dict[str, torch.Tensor] | None = None) -> None:
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            save_stop_tokens(self.model, Path(output_dir))

    def _run_epoch(self, **loop: Any) -> None:
        if self.state.global_step < self.state.max_steps:  # else Trainer, resumed at its last step, takes another
            super()._run_epoch(**loop)
