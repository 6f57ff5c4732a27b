"""Dense, aligned memory for arenas and packed weights."""

import math
from dataclasses import dataclass

import numpy as np

from opkiln.graph import DType, Op, TensorType, Value, current

CACHE_LINE = 64


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """Starts on a cache line, and has a spare one after its end, which integer kernels may read into."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 2 * CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


@dataclass(frozen=True)
class Dense(Op):
    """The same tensor, laid out row-major. As a constant, it starts on a cache line."""

    folds_eagerly = False

    def infer(self, x: Value) -> TensorType:
        return x.type

    def reference(self, x: np.ndarray) -> np.ndarray:
        dense = aligned_empty(x.shape, x.dtype)
        dense[...] = x
        return dense


def dense(x: Value) -> Value:
    return current().apply(Dense(), x)
