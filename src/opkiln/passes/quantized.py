"""Turns float products of dequantized operands into integer ones, for every front end:

    matmul(dequantize(a, sa, za), dequantize(b, sb, zb))  ->  float(matmul(a - za, b - zb)) * (sa * sb)

The sums are then exact. A bias, an activation and the `quantize` that follow fuse into the epilogue.
Products of dequantized float8 get the same form, with float32 sums.
"""

from typing import NamedTuple

from opkiln import ops
from opkiln.graph import Node, Value, current, dims, dtypes
from opkiln.graph.evaluate import evaluate
from opkiln.graph.rewrite import Uses
from opkiln.passes.matching import behind_views, is_row, spread_operands

_MAX_DEPTH = (1 << 31) // 255**2
"""With more terms, a sum could overflow int32."""


class _ScaledFloat8(NamedTuple):
    codes: Value
    scale: Value


def float8_products(node: Node, uses: Uses) -> Value | None:
    """Moves the scales of float8 operands behind the product, so that a kernel can read those as they are."""
    if node.is_constant or not isinstance(node.op, ops.MatMul | ops.Conv | ops.ConvTranspose):
        return None
    a, b = node.inputs
    left, right = _scaled_float8(a), _scaled_float8(b)
    # A scale can move only if it is the same for all the terms of each sum.
    by_row = isinstance(node.op, ops.MatMul) and left is not None and left.scale.shape[-1:] == (1,)
    if left and not (left.scale.size == 1 or by_row):
        left = None
    if right and not is_row(right.scale):
        right = None
    if not (left or right) or dtypes.arithmetic_type(node.output.dtype) != dtypes.float32:
        return None
    sums = current().apply(
        node.op, ops.widen(left.codes if left else a), ops.widen(right.codes if right else b)
    )
    if left:
        sums *= ops.widen(left.scale if by_row else ops.relabel(left.scale, ()))
    if right:
        sums *= ops.widen(ops.along(right.scale, -1, sums.rank))
    return ops.cast(sums, node.output.dtype)


def _scaled_float8(x: Value) -> _ScaledFloat8 | None:
    """The codes and the scale behind a dequantized operand whose zero point is 0."""
    if x.dtype == dtypes.float32 and (widened := behind_views(x, ops.Cast)):
        (x,) = widened
    operands = behind_views(x, ops.Dequantize)
    if not operands and x.is_constant:
        operands = spread_operands(x, ops.Dequantize)
    if not operands or operands[0].dtype not in dtypes.FLOAT8 or not dtypes.is_float(x.dtype):
        return None
    codes, scale, zero = operands
    if not zero.is_constant or evaluate(zero).astype(bool).any():
        return None
    if x.is_constant and x.size != 0 and not is_row(scale):
        # Its rows may all be equal, if it was broadcast on its way through the views.
        rows = evaluate(scale).reshape(-1, dims.example(scale.shape[-1]))
        if (rows == rows[0]).all():
            scale = ops.along(ops.constant(rows[0].copy()), -1, x.rank)
    return _ScaledFloat8(codes, scale)


def integer_products(node: Node, uses: Uses) -> Value | None:
    if node.is_constant or not isinstance(node.op, ops.MatMul | ops.Conv | ops.ConvTranspose):
        return None
    left, right = (behind_views(x, ops.Dequantize) for x in node.inputs)
    if not (left and right) or node.output.dtype != dtypes.float32:
        return None
    (a, a_scale, a_zero), (b, b_scale, b_zero) = left, right
    depth = b.shape[-2] if isinstance(node.op, ops.MatMul) else dims.product(b.shape[:-1])
    if not (
        {a.dtype, b.dtype} <= {dtypes.int8, dtypes.uint8}
        and a_scale.size == 1
        and is_row(b_scale)
        and dims.at_most(depth, _MAX_DEPTH)
    ):
        return None
    sums = current().apply(node.op, ops.center(a, a_zero), ops.center(b, b_zero))
    scale = ops.relabel(a_scale, ()) * ops.along(b_scale, -1, sums.rank)
    return ops.cast(sums, dtypes.float32) * scale
