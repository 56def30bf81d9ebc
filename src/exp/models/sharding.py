"""Keep ZeRO-3 away from models that must stay whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from transformers.integrations import deepspeed


@contextmanager
def unsharded() -> Iterator[None]:
    """Under ZeRO-3, `from_pretrained` shards every model, even one that no engine will ever gather."""
    with mock.patch.object(deepspeed, "_hf_deepspeed_config_weak_ref", None):
        yield
