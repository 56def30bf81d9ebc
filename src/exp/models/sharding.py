"""Keep ZeRO-3 away from models that must stay whole, and shard one that had to be whole while it was loaded."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from transformers.integrations.deepspeed import deepspeed_config, is_deepspeed_zero3_enabled

from exp.private import without_deepspeed_config


@contextmanager
def unsharded() -> Iterator[None]:
    """Under ZeRO-3, `from_pretrained` shards every model, even one that no engine will ever gather."""
    with without_deepspeed_config():
        yield


def shard(model: nn.Module) -> None:
    """Where `from_pretrained` would have, a weight at a time. The engine would first move all of them to the device."""
    if not is_deepspeed_zero3_enabled():
        return
    import deepspeed

    device = deepspeed.zero.Init(module=model, config_dict_or_path=deepspeed_config()).local_device
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
