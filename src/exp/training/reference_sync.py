"""`trainer.sync_ref_model`: move the reference toward the policy."""

from contextlib import AbstractContextManager, nullcontext

from torch import nn
from trl import SyncRefModelCallback


class ReferenceSync(SyncRefModelCallback):
    """A weight at a time. Under ZeRO-3, TRL's gathers both whole models."""

    @staticmethod
    def sync_target_model(model: nn.Module, target_model: nn.Module, alpha: float) -> None:
        for target, source in zip(target_model.parameters(), model.parameters(), strict=True):
            with _gathered(source, None), _gathered(target, modifier_rank=0):
                target.data.mul_(1.0 - alpha).add_(source.data, alpha=alpha)


def _gathered(weight: nn.Parameter, modifier_rank: int | None) -> AbstractContextManager[None]:
    if not hasattr(weight, "ds_id"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(weight, modifier_rank)
