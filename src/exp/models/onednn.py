"""Float32 matrix products by oneDNN. torch sends them to MKL, which is half as fast on AMD's CPUs.

The kernels are replaced below autograd, so that every model's forward and backward passes take them.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from exp.private import onednn_linear

# Below these, preparing the operands costs more than the product saves.
_FEWEST_ROWS, _NARROWEST, _NARROWEST_TRANSPOSED, _LEAST_WORK = 8, 64, 256, 2**22


@contextmanager
def onednn_products(enabled: bool | None) -> Iterator[None]:
    """For the whole process."""
    libraries = [_overrides()] if enabled and torch.backends.mkldnn.is_available() else []
    try:
        yield
    finally:
        libraries.clear()  # a library's kernels go when it does


def _overrides() -> torch.library.Library:
    stock_mm, stock_addmm, stock_addmm_ = (
        torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed for name in ("mm", "addmm", "addmm_")
    )

    def mm(keys: Any, left: Tensor, right: Tensor) -> Tensor:
        return onednn_linear(left, right.T) if _gains(left, right) else stock_mm(keys, left, right)

    def addmm(keys: Any, start: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
        if factors or not _gains(left, right) or start.dtype != left.dtype:
            return stock_addmm(keys, start, left, right, **factors)
        return onednn_linear(left, right.T).add_(start)

    def addmm_(keys: Any, total: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
        if factors or not _gains(left, right) or total.dtype != left.dtype:
            return stock_addmm_(keys, total, left, right, **factors)
        return total.add_(onednn_linear(left, right.T))

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for kernel in (mm, addmm, addmm_):
            library.impl(kernel.__name__, kernel, "CPU", with_keyset=True)
    return library


def _gains(left: Tensor, right: Tensor) -> bool:
    if left.dtype is not torch.float32 or right.dtype is not torch.float32 or not left.ndim == right.ndim == 2:
        return False
    (rows, depth), (right_depth, columns) = left.shape, right.shape
    if rows < _FEWEST_ROWS or columns < _NARROWEST or rows * depth * columns < _LEAST_WORK or depth != right_depth:
        return False
    is_deep = depth >= (_NARROWEST if left.is_contiguous() else _NARROWEST_TRANSPOSED)
    return is_deep and (right.is_contiguous() or right.T.is_contiguous())
