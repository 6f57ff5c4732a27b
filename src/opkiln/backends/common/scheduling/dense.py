"""Asking for a tensor in row-major order, as packed weights are."""

from dataclasses import dataclass

import numpy as np

from opkiln.graph import Op, TensorType, Value, current
from opkiln.system.memory import aligned_empty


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
