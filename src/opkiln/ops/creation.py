"""Values out of nothing: constants, ranges, and small tensors of dims."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.graph import Constant, Dim, Dims, DType, Expr, Op, TensorType, Value, current, dims, dtypes
from opkiln.graph.builder import SMALL
from opkiln.graph.evaluate import evaluate
from opkiln.graph.leaves import wrap_int64
from opkiln.ops.checks import require_extents


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ..., length - 1."""

    length: Dim

    def infer(self) -> TensorType:
        return TensorType(dtypes.int64, (self.length,))

    def reference(self) -> np.ndarray:
        return np.arange(dims.example(self.length), dtype=np.int64)


def iota(length: Dim) -> Value:
    require_extents((length,), "a length")
    return current().apply(Iota(length))


def constant(data: Any, dtype: DType | None = None) -> Value:
    """A stored tensor. The array is not copied, and must not change afterwards."""
    with np.errstate(all="ignore"):
        array = np.asarray(data, dtype)
    return current().apply(Constant(array.astype(object) if array.dtype.kind == "U" else array))


def from_dims(elements: Any, dtype: DType = dtypes.int64) -> Value:
    """An integer tensor holding a dim, or a sequence or object array of them."""
    table = np.array(elements, dtype=object)
    flat = tuple(dims.compact(dim) if isinstance(dim, Expr) else wrap_int64(int(dim)) for dim in table.flat)
    op = Dims(flat, table.shape, dtype)
    if any(isinstance(dim, Expr) for dim in flat):
        return current().apply(op)
    return constant(op.reference())


def known_dims(x: Value) -> np.ndarray | None:
    """The elements as an object array of dims, if `x` is a small integer tensor known without running."""
    if isinstance(x.op, Dims):
        return np.array(x.op.elements, dtype=object).reshape(x.op.shape)
    if x.is_constant and x.dtype.kind in "iub" and dims.example(x.size) <= SMALL:
        array = evaluate(x)
        return (array.astype(np.int64) if x.dtype == dtypes.bool_ else array).astype(object)
    return None


def symbolic_operands(*operands: Value) -> list[np.ndarray] | None:
    """`known_dims` of each operand, if all are known and some are symbolic."""
    if not any(isinstance(x.op, Dims) for x in operands):
        return None
    tables = [table for x in operands if (table := known_dims(x)) is not None]
    return tables if len(tables) == len(operands) else None


def known_scalar(x: Value) -> Any:
    """The value of a one-element constant as a Python number, or None."""
    return x.op.array.item() if isinstance(x.op, Constant) and x.op.array.size == 1 else None
