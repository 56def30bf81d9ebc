"""Keep ZeRO-3 away from models that must stay whole."""

from collections.abc import Iterator
from contextlib import contextmanager

from exp.private import without_deepspeed_config


@contextmanager
def unsharded() -> Iterator[None]:
    """Under ZeRO-3, `from_pretrained` shards every model, even one that no engine will ever gather."""
    with without_deepspeed_config():
        yield
