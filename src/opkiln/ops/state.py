"""Updating large state, such as weights in training, without a second copy of it."""

from dataclasses import dataclass

import numpy as np

from opkiln.graph import Op, TensorType, Value, current
from opkiln.ops.checks import require_same_type, require_shape


@dataclass(frozen=True)
class Replace(Op):
    """(old, new) -> new. A back end may put the result in the memory of `old`, where that is safe."""

    foldable = False

    def infer(self, old: Value, new: Value) -> TensorType:
        return new.type

    def reference(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return new


def replacing(old: Value, new: Value) -> Value:
    """Marks the output `new` as the next value of the input `old`, whose writable array the caller gives up.

    A call that fails on its data leaves `old` as it was, provided that `new` depends on that data.
    """
    require_same_type(old, new)
    require_shape(new, old.shape, "the new state")
    return current().apply(Replace(), old, new)
