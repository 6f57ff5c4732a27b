"""A product whose kernel reads the operands as they are stored, and converts them on the way.

`nests` turns it into loops.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from opkiln import ops
from opkiln.backends.common import costs
from opkiln.backends.common.nests import Product, windows_abut
from opkiln.graph import Dim, DType, Op, TensorType, Value, current, dtypes
from opkiln.ops.linear import sum_type
from opkiln.passes.matching import behind_views

_MAX_PHASES = 1024


@dataclass(frozen=True)
class Contraction(Op):
    """`product` of operands that are converted as they are read. The sums are not rounded."""

    product: Product
    round_to: tuple[DType | None, ...]
    """For each operand, a type that it is rounded to first."""
    direct: bool = False
    """Whether to sum element by element, and not in packed tiles."""
    foldable = False

    def infer(self, left: Value, right: Value) -> TensorType:
        return TensorType(sum_type(left.dtype), self.product.infer(left, right).shape)

    def flops(self, left: Value, right: Value) -> Dim:
        return costs.product_flops(self.product, left, right)


def before_widening(x: Value) -> Value:
    """The narrow float that a float32 value was cast from, or else the value itself."""
    widened = behind_views(x, ops.Cast) if x.dtype == dtypes.float32 else None
    return widened[0] if widened and _is_narrow(widened[0].dtype) else x


def as_stored(x: Value) -> tuple[Value, DType | None]:
    """An operand as it lies in memory, and any type that the graph rounds it to before the product."""
    x = before_widening(x)
    rounded = behind_views(x, ops.SaturatingCast)
    if rounded and (_is_narrow(rounded[0].dtype) or rounded[0].dtype == dtypes.float32):
        return rounded[0], x.dtype
    return x, None


def has_float8(*operands: Value) -> bool:
    """Whether any is stored as float8, or rounded to it."""
    for operand in operands:
        stored, round_to = as_stored(operand)
        if stored.dtype in dtypes.FLOAT8 or round_to in dtypes.FLOAT8:
            return True
    return False


def _is_narrow(dtype: DType) -> bool:
    return dtype in (*dtypes.FLOAT8, dtypes.float16, dtypes.bfloat16)


def has_fixed_phases(product: Product) -> bool:
    """Whether it can be a `Contraction`. A transposed convolution takes a launch for each phase."""
    if not isinstance(product, ops.ConvTranspose):
        return True
    phases = math.prod(
        stride for axis, stride in enumerate(product.strides) if not windows_abut(product, axis)
    )
    return phases <= _MAX_PHASES and all(isinstance(cut, int) for cut in product.before)


def contract(product: Product, left: Value, right: Value, direct: bool = False) -> Value:
    (left, left_rounding), (right, right_rounding) = as_stored(left), as_stored(right)
    return current().apply(Contraction(product, (left_rounding, right_rounding), direct), left, right)
