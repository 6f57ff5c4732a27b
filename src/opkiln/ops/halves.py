"""Keeping float32 between the operators of a 16-bit model, as ONNX Runtime does.

A 16-bit result is built as a float32 one behind a `LazyCast`. Arithmetic looks through that, so a chain

    mul(x, x) -> reduce_add -> sqrt

neither overflows nor rounds on the way. Whatever needs the 16 bits themselves, such as an output or a host
operator, reads the cast. Stored tensors that are only moved about, such as embeddings, stay narrow.
"""

from collections.abc import Sequence

from opkiln.graph import Op, Value, current, dtypes
from opkiln.ops.arithmetic import HALVES, Cast, Elementwise, LazyCast, Require, Where, cast, unrounded
from opkiln.ops.indexing import Concat, Pad, Scatter, Take
from opkiln.ops.linear import MatMul
from opkiln.ops.reduction import Accumulate, ArgReduce, ArgSort, Normalize, Reduce, Softmax
from opkiln.ops.views import View
from opkiln.ops.windows import Window

_ARITHMETIC = Elementwise, MatMul, Window, Reduce, Accumulate, Softmax, Normalize
_SELECTIONS = View, Concat, Pad, Take, Scatter, Where, Require, ArgReduce, ArgSort
"""These round nothing, so they are done in float32 only where an operand already is."""


def keep_float32(op: Op, inputs: Sequence[Value]) -> Value | None:
    """Builds `op` without rounding to 16 bits, or returns None if it is to be built as it is."""
    if isinstance(op, Cast):
        (x,) = inputs
        if op.dtype in HALVES:
            return current().node(LazyCast(op.dtype), cast(x, dtypes.float32)).output
        return cast(unrounded(x), op.dtype) if isinstance(x.op, LazyCast) else None
    halves = [x for x in inputs if x.dtype in HALVES]
    if not halves:
        return None
    computes = isinstance(op, _ARITHMETIC) or (isinstance(op, Scatter) and op.combine != "replace")
    if not (computes or (isinstance(op, _SELECTIONS) and any(isinstance(x.op, LazyCast) for x in halves))):
        return None
    result = current().apply(op, *(cast(x, dtypes.float32) if x.dtype in HALVES else x for x in inputs))
    return cast(result, halves[0].dtype) if result.dtype == dtypes.float32 else result
