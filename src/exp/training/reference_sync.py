"""`trainer.sync_ref_model`: move the reference toward the policy."""

from torch import nn
from trl import SyncRefModelCallback

from exp.models.sharding import gathered


class ReferenceSync(SyncRefModelCallback):
    """A weight at a time. Under ZeRO-3, TRL's gathers both whole models."""

    @staticmethod
    def sync_target_model(model: nn.Module, target_model: nn.Module, alpha: float) -> None:
        for target, source in zip(target_model.parameters(), model.parameters(), strict=True):
            with gathered([source]), gathered([target], modifier_rank=0):
                target.data.mul_(1.0 - alpha).add_(source.data, alpha=alpha)
