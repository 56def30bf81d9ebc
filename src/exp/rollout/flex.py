"""A pack's attention on a GPU: one fused kernel, which reads a prefix where it lies and skips hidden blocks."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from exp.errors import first_line
from exp.rollout.attention import Variant
from exp.rollout.tiles import TiledLayout
from exp.rollout.tree import PrefixTree, Visibility

BLOCK = 128


@cache
def kernel(backend: str = "inductor") -> Callable[..., Any]:
    """For any lengths."""
    return torch.compile(flex_attention, dynamic=True, backend=backend)


class FlexLayout:
    """A layer for which the kernel fails its check is attended in tiles."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree, self._device = tree, device
        self._padding = max(-len(tree) % BLOCK, 2 * BLOCK - len(tree))  # a single block would be compiled for by itself
        self.visibility = Visibility.of(tree, device, self._padding)
        self._masks: dict[int | None, BlockMask] = {}  # by window

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None, variant: Variant
    ) -> Tensor:
        shapes = tuple(states.shape[1:] for states in (query, key, value))
        if _kernel_is_right(shapes, value.dtype, value.device, scaling, variant.softcap, variant.sinks is not None):
            return self.fused(query, key, value, scaling, variant)
        return self._tiles.attend(layer, query, key, value, scaling, variant)

    @cached_property
    def _tiles(self) -> TiledLayout:
        return TiledLayout(self._tree, self._device)

    def fused(self, query: Tensor, key: Tensor, value: Tensor, scaling: float | None, variant: Variant) -> Tensor:
        if variant.window not in self._masks:
            self._masks[variant.window] = block_mask(self.visibility, variant.window)
        # Strides, autocast and which inputs have gradients are made alike, or each combination would be compiled.
        inputs = [pad(part.to(value.dtype), (0, 0, 0, 0, 0, self._padding)) for part in (query, key, value)]
        inputs = [part.contiguous()[None].transpose(1, 2).requires_grad_(torch.is_grad_enabled()) for part in inputs]
        with torch.autocast(value.device.type, enabled=False):
            output, extra = kernel()(
                *inputs,
                score_mod=None if variant.softcap is None else _capped(variant.softcap),
                block_mask=self._masks[variant.window],
                scale=scaling,
                enable_gqa=True,
                return_aux=AuxRequest(lse=variant.sinks is not None),
            )
        if variant.sinks is not None:  # the share of the softmax that the sink leaves
            output = (output * torch.sigmoid(extra.lse - variant.sinks[:, None])[..., None]).to(value.dtype)
        return output[0].transpose(0, 1)[: len(query)]


def block_mask(visibility: Visibility, window: int | None) -> BlockMask:
    """From the range of queries that sees each key. `create_block_mask` would look at every pair of tokens."""
    positions, ends, tokens = visibility.positions, visibility.ends, len(visibility.ends)
    keys = torch.arange(tokens, device=ends.device)
    firsts = keys[::BLOCK, None]
    overlaps = (torch.minimum(ends, firsts + BLOCK) - torch.maximum(keys, firsts)).clamp(min=0)
    seen = overlaps.unflatten(1, (-1, BLOCK)).sum(2)[None, None]  # pairs in each square of blocks
    is_read, is_full = seen > 0, seen == BLOCK**2
    if window is not None:
        lowest, highest = positions.view(-1, BLOCK).aminmax(dim=1)
        is_read &= lowest[:, None] - highest < window
        is_full &= highest[:, None] - lowest < window
    # A tensor, so that layers with any window or none share one compiled kernel.
    reach = positions + (window or tokens)

    def sees(_: Tensor, __: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (positions[query] < reach[key])

    lists = *_listed(is_read & ~is_full), *_listed(is_full)
    return BlockMask.from_kv_blocks(*lists, BLOCK, sees, seq_lengths=(tokens, tokens))


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    return chosen.sum(-1).int(), chosen.int().argsort(dim=-1, descending=True, stable=True).int().contiguous()


def _capped(softcap: float) -> Callable[..., Tensor]:
    constant = repr(softcap)  # torch.compile would make a symbol of a number, which the kernel can't take

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return float(constant) * torch.tanh(score / float(constant))

    return capped


@cache
def _kernel_is_right(*layer: Any) -> bool:
    """It is compiled on first use, which takes Triton and a C compiler, and a GPU on which its blocks fit."""
    try:
        # The hooks hide this backward pass from a gradient checkpoint that we may be inside of.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            error = error_against_tiles(*layer)
        problem = None if error < 0.03 else f"its results were off by {error:.0%}"
    except Exception as raised:
        problem = first_line(raised)
    if problem:
        logging.getLogger(__name__).warning("Flex attention is not used, so the update is slower: %s", problem)
    return problem is None


def error_against_tiles(
    shapes: Sequence[torch.Size],
    dtype: torch.dtype,
    device: torch.device,
    scaling: float | None,
    softcap: float | None,
    has_sinks: bool,
) -> float:
    """The largest relative error of the output and of the gradients, on a made-up pack."""
    tree = PrefixTree.of([(0,) * 300 + (1,) * 90, (0,) * 300 + (2,) * 150, (3,) * 47])
    pack, tokens = (tree, device), len(tree)
    generator = torch.Generator().manual_seed(0)
    parts = [torch.randn(tokens, *shape, generator=generator) for shape in (*shapes, (shapes[0][0], shapes[2][1]))]
    parts[0] /= (scaling or shapes[0][1] ** -0.5) * shapes[0][1] ** 0.5  # so that the scores are about 1
    query, key, value, weights = (part.to(device, dtype).requires_grad_() for part in parts)
    sinks = torch.linspace(0, 5, shapes[0][0], device=device, dtype=dtype) if has_sinks else None
    variant = Variant(window=350, softcap=softcap, sinks=sinks)
    fused = FlexLayout(*pack).fused(query, key, value, scaling, variant)
    tiled = TiledLayout(*pack).attend(nn.Identity(), query, key, value, scaling, variant)
    actual, expected = ((out, *torch.autograd.grad(out, (query, key, value), weights)) for out in (fused, tiled))
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()
