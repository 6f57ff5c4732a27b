"""Matrix products."""

from dataclasses import dataclass

import numpy as np

from opkiln.errors import ModelError
from opkiln.graph import DType, Op, TensorType, Value, current, dtypes
from opkiln.ops.arithmetic import aligned_shape
from opkiln.ops.checks import misfit, require_same_type, spell
from opkiln.ops.precision import may_narrow
from opkiln.ops.views import align, broadcast_shapes, relabel, squeeze, unsqueeze


def product_type(dtype: DType) -> DType:
    """Sums of products of 8- and 16-bit integers are int32. Other types keep their own."""
    return dtypes.int32 if dtypes.is_integer(dtype) and dtype.itemsize < 4 else dtype


def sum_type(dtype: DType) -> DType:
    """What products of this type are added up in."""
    return dtypes.arithmetic_type(product_type(dtype))


def exact_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b` in a type that loses nothing before the final rounding or wrap."""
    if dtypes.is_integer(a.dtype) and a.dtype.itemsize < 4:
        # BLAS is far faster than NumPy's integer loop, and float64 holds these sums exactly.
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)
    wide = dtypes.arithmetic_type(a.dtype)
    return a.astype(wide, copy=False) @ b.astype(wide, copy=False)


@dataclass(frozen=True)
class MatMul(Op):
    """`[..., m, k] @ [..., k, n]`. The second operand is one matrix, or aligned with the first."""

    @property
    def name(self) -> str:
        return "matmul"

    def infer(self, a: Value, b: Value) -> TensorType:
        batch = a.shape[:-2]
        if b.rank > 2:
            batch = aligned_shape([batch, b.shape[:-2]])
        return TensorType(product_type(a.dtype), (*batch, a.shape[-2], b.shape[-1]))

    def reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return exact_product(a, b)


@may_narrow
def matmul(a: Value, b: Value) -> Value:
    """`numpy.matmul`, vectors and broadcasting included."""
    require_same_type(a, b)
    if not dtypes.is_number(a.dtype) or 0 in (a.rank, b.rank):
        raise ModelError(f"cannot multiply {a.type} by {b.type} as matrices")
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), -2 if b.rank > 1 else -1)
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    if not current().guards.equal(a.shape[-1], b.shape[-2]):
        raise misfit(
            f"cannot multiply matrices of shapes {spell(a.shape)} and {spell(b.shape)}",
            a.shape[-1],
            b.shape[-2],
        )
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    is_one_matrix = all(dim == 1 for dim in b.shape[:-2])
    b = relabel(b, b.shape[-2:]) if is_one_matrix else align(b, batch + b.shape[-2:])
    return current().apply(MatMul(), align(a, batch + a.shape[-2:]), b)
