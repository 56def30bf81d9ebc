"""The trained weights on their way to the samplers. With LoRA those are only the adapter's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from exp.models.sharding import gathered, whole_shape
from exp.progress import made_progress
from exp.rollout.link import Link
from exp.training.experience.remote.protocol import Bucket

BUCKET_BYTES = 2**28  # or one weight, if that is larger


def buckets_of(model: nn.Module) -> list[Bucket]:
    buckets: list[Bucket] = []
    room = 0
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        dtype, shape = str(weight.dtype).removeprefix("torch."), whole_shape(weight)
        size = shape.numel() * weight.element_size()
        if not buckets or size > room or dtype != buckets[-1].dtype:
            buckets.append(Bucket(dtype, {}))
            room = BUCKET_BYTES
        buckets[-1].shapes[name] = list(shape)
        room -= size
    return buckets


def send_weights(link: Link, model: nn.Module, buckets: Sequence[Bucket]) -> None:
    """Every trainer calls this, since rank 0 needs their shards under ZeRO-3."""
    for bucket in buckets:
        weights = [model.get_parameter(name) for name in bucket.shapes]
        with gathered(weights):
            if link.rank == 0:
                link.broadcast(torch.cat([weight.data.flatten() for weight in weights]))
        made_progress()


def receive_weights(link: Link, buckets: Sequence[Bucket]) -> dict[str, Tensor]:
    """They wait in the node's RAM, since the device may still be sampling with earlier ones."""
    weights = {}
    for bucket in buckets:
        sizes = list(map(math.prod, bucket.shapes.values()))
        link.broadcast(flat := torch.empty(sum(sizes), dtype=getattr(torch, bucket.dtype), device=link.device))
        for (name, shape), part in zip(bucket.shapes.items(), flat.split(sizes), strict=True):
            weights[name] = part.view(shape).to("cpu", copy=True)
    return weights
