"""One piece of a convolution as a graph, which reads and writes the caller's arrays where they lie."""

from dataclasses import dataclass

import numpy as np

from opkiln import ops
from opkiln.backends.common.solvers import Windowed
from opkiln.graph import DType, Value, current, dtypes
from opkiln.ops.rounding import scramble
from opkiln.ops.state import replacing
from opkiln.ops.views import inverse, restrided
from opkiln.ops.windows import Ints


@dataclass(frozen=True)
class Recipe:
    """Its arguments are the memory of the two operands, the scale, any keys, and the array for the result."""

    op: Windowed
    views: tuple[ops.Restride, ...]
    round_to: tuple[DType | None, ...]
    result_order: Ints
    """From the result's axes in memory to the graph's."""
    scaled: bool

    def lower(self, inputs: list[Value]) -> list[Value]:
        first, second, scale, *keys, out = inputs
        image, other = map(current().apply, self.views, (first, second))
        if isinstance(self.op, ops.ConvTranspose):
            other = ops.reversed_filters(other, self.op.groups)
        factors = (
            ops.widen(x if dtype is None else ops.round_to_nearest(x, dtype))
            for x, dtype in zip((image, other), self.round_to, strict=True)
        )
        result = self._finish(current().apply(self.op, *factors), scale, keys, out.dtype)
        return [replacing(out, ops.transpose(result, inverse(self.result_order)))]

    def _finish(self, sums: Value, scale: Value, keys: list[Value], dtype: DType) -> Value:
        if sums.dtype == dtype and not self.scaled:
            return sums
        wide = ops.cast(sums, scale.dtype)
        wide = wide * scale if self.scaled else wide
        if not keys or wide.dtype == dtype:
            return ops.round_to_nearest(wide, dtype)
        return ops.round_at_random(
            wide, dtype, [ops.along(key, axis, sums.rank) for axis, key in enumerate(keys)]
        )


def scale_type(operand_type: DType) -> DType:
    """float32 would round a large integer sum before it is scaled."""
    return dtypes.float32 if dtypes.is_float(operand_type) else dtypes.float64


def view_of(shape: Ints, byte_strides: Ints, itemsize: int) -> tuple[ops.Restride, int]:
    """Where an array lies in the stretch of memory that it spans, and the elements in that stretch."""
    if 0 in shape:
        return ops.Restride(shape, (0,) * len(shape), 0), 0
    strides = tuple(
        0 if length == 1 else stride // itemsize for length, stride in zip(shape, byte_strides, strict=True)
    )
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return ops.Restride(shape, strides, -sum(min(x, 0) for x in reaches)), sum(map(abs, reaches)) + 1


def memory_of(x: np.ndarray, length: int) -> np.ndarray:
    """That stretch as a vector."""
    ascending = x[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in x.strides)]
    if (by_stride := ascending.transpose(descending_strides(ascending))).flags.c_contiguous:
        return by_stride.reshape(-1)
    return restrided(ascending, (length,), (x.itemsize,))


def descending_strides(x: np.ndarray) -> Ints:
    return tuple(sorted(range(x.ndim), key=lambda axis: -x.strides[axis]))


def random_keys(seed: int, ranges: list[range]) -> list[np.ndarray]:
    """A key for each index along each axis. An element's chance depends only on the seed and its place."""
    salts = np.random.SeedSequence(seed).generate_state(2 * len(ranges)).reshape(-1, 2)
    return [
        scramble(scramble(np.arange(part.start, part.stop).astype(np.uint32) ^ first) + second)
        for part, (first, second) in zip(ranges, salts, strict=True)
    ]
