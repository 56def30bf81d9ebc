"""Linear layers made cheap for sampling.

LoRA is folded into the base weights, which afterwards are restored from an exact copy. Subtracting the adapter
again would round them a little more each time.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import psutil
import torch
from torch import Tensor, nn

from exp.rollout.layers import LoraLinear, lora_linears, replaced_forwards

_FEW_ROWS = 64


@contextmanager
def merged_linears(model: nn.Module) -> Iterator[None]:
    # Folding into an output layer that is tied to the embeddings would change those too.
    uses = Counter(weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False))
    adapted = {layer: parts for layer, parts in lora_linears(model).items() if uses[parts.weight.data_ptr()] == 1}
    if not _fits([parts.weight for parts in adapted.values()]):
        logging.getLogger(__name__).warning("No room for a copy of the weights: sampling through the adapter.")
        adapted = {}
    plain = [layer for layer in model.modules() if type(layer) is nn.Linear and "forward" not in vars(layer)]
    forwards: dict[nn.Module, partial[Tensor]] = {layer: partial(_linear, layer.weight, layer.bias) for layer in plain}
    forwards |= {layer: partial(_linear, parts.weight, parts.bias) for layer, parts in adapted.items()}
    originals = [(parts.weight, _exact_copy(parts.weight)) for parts in adapted.values()]
    try:
        for parts in adapted.values():
            _fold(parts)
        with replaced_forwards(forwards):
            yield
    finally:
        for weight, original in originals:
            weight.copy_(original)


def _exact_copy(weight: Tensor) -> Tensor:
    """Most models are released in bfloat16, so even loaded in float32 half the bytes hold all of them."""
    compact = weight.to(torch.bfloat16, copy=True)
    return compact if torch.equal(compact.to(weight.dtype), weight) else weight.clone()


def _fold(parts: LoraLinear) -> None:
    total = parts.weight.float().addmm_(parts.up.float(), parts.down.float(), alpha=parts.scale)
    parts.weight.copy_(total)


def _fits(weights: list[Tensor]) -> bool:
    """Leaves as much again for the cache and the activations."""
    needed = 2 * sum(weight.nbytes for weight in weights)
    if weights and (device := weights[0].device).type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return needed < torch.cuda.mem_get_info(device)[0] + reusable
    return needed < psutil.virtual_memory().available


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    rows = x.flatten(0, -2)
    if x.is_cuda or len(rows) > _FEW_ROWS:
        return nn.functional.linear(x, weight, bias)
    # For a few rows, a CPU's BLAS is up to three times faster with the large matrix on the left.
    # For exactly one it uses a single thread, so that row goes in twice.
    columns = torch.cat([rows, rows]).T if len(rows) == 1 else rows.T
    output = torch.mm(weight, columns).T[: len(rows)].contiguous()
    return (output if bias is None else output.add_(bias)).view(*x.shape[:-1], -1)
