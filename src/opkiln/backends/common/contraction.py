"""Matmul, convolution and its two gradients as one kind of loop nest over operands that stay as stored.

    for each index of every loop:  result[...] += left[...] * right[...]

Every loop moves through each tensor by a fixed stride, so layouts, groups, strides and dilations are all
just numbers. Loops may also slide along a spatial axis of the left operand, which is zero beyond its ends.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opkiln import ops
from opkiln.backends.common import costs
from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.graph import Dim, DType, Op, Shape, TensorType, Value, current, dims, dtypes
from opkiln.ops.linear import sum_type
from opkiln.passes.matching import behind_views

Product = ops.MatMul | ops.Conv | ops.ConvTranspose | ops.ConvFilterGradient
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
    widened = behind_views(x, ops.Cast) if x.dtype == dtypes.float32 else None
    return widened[0] if widened and _is_narrow(widened[0].dtype) else x


def as_stored(x: Value) -> tuple[Value, DType | None]:
    """What a float32 operand was widened from, and the type that this was rounded to on the way."""
    x = before_widening(x)
    rounded = behind_views(x, ops.SaturatingCast)
    if rounded and (_is_narrow(rounded[0].dtype) or rounded[0].dtype == dtypes.float32):
        return rounded[0], x.dtype
    return x, None


def has_float8(*operands: Value) -> bool:
    return any(
        dtype in dtypes.FLOAT8 for x, rounded in map(as_stored, operands) for dtype in (x.dtype, rounded)
    )


def _is_narrow(dtype: DType) -> bool:
    return dtype in (*dtypes.FLOAT8, dtypes.float16, dtypes.bfloat16)


def has_fixed_phases(product: Product) -> bool:
    """Whether it can be a `Contraction`, which takes a launch for each phase of a transposed convolution."""
    if not isinstance(product, ops.ConvTranspose):
        return True
    phases = math.prod(stride for axis, stride in enumerate(product.strides) if not _tiles(product, axis))
    return phases <= _MAX_PHASES and all(isinstance(cut, int) for cut in product.before)


def contract(product: Product, left: Value, right: Value, direct: bool = False) -> Value:
    (left, left_rounding), (right, right_rounding) = as_stored(left), as_stored(right)
    return current().apply(Contraction(product, (left_rounding, right_rounding), direct), left, right)


class Role(enum.Enum):
    """The operands that a loop of the result moves through, or that the loop is summed over."""

    BOTH = enum.auto()
    LEFT = enum.auto()
    RIGHT = enum.auto()
    SUM = enum.auto()


class Move(NamedTuple):
    axis: int
    step: Dim = 1


@dataclass(frozen=True)
class NestLoop:
    role: Role
    extent: Dim
    left: Dim = 0
    """The stride in that operand, as is `right`."""
    right: Dim = 0
    result: Move | None = None
    slide: Move | None = None
    """Its axis counts the nest's `edges`."""


class Edge(NamedTuple):
    """A spatial axis along which a nest may leave the left operand."""

    start: Dim
    length: Dim
    is_small: bool
    """Whether 32 bits surely hold every coordinate."""


@dataclass(frozen=True)
class Nest:
    """The operands' offsets are those for the first pass of every loop."""

    loops: tuple[NestLoop, ...]
    left: Strided
    right: Strided
    result_starts: Shape
    edges: tuple[Edge, ...] = ()

    def of(self, role: Role) -> list[NestLoop]:
        return [loop for loop in self.loops if loop.role is role]

    def along(self, loops: Sequence[NestLoop], x: Strided) -> Strided:
        """A tensor of the result's shape, with one axis for each of these loops."""
        strides = (x.strides[loop.result.axis] * loop.result.step if loop.result else 0 for loop in loops)
        return replace(x.window(self.result_starts, extents(loops)), strides=tuple(strides))


def extents(loops: Sequence[NestLoop]) -> Shape:
    return tuple(loop.extent for loop in loops)


def nests(product: Product | ops.Pool, left: Strided, right: Strided, shape: Shape) -> list[Nest]:
    """Together they write each element of a result of that shape once. No loop has just one pass."""
    match product:
        case ops.MatMul():
            found = [_matmul(left, right, shape)]
        case ops.Conv():
            found = [_conv(product, left, right, shape)]
        case ops.ConvTranspose():
            found = list(_phases(product, left, right, shape))
        case ops.ConvFilterGradient():
            found = [_filter_gradient(product, left, right, shape)]
        case ops.Pool():
            found = [_pool(product, left, shape)]
    return [replace(nest, loops=tuple(loop for loop in nest.loops if loop.extent != 1)) for nest in found]


def _matmul(a: Strided, b: Strided, shape: Shape) -> Nest:
    rank, loops = len(shape), []
    a_strides, b_strides = (x.stretched((*shape[:-2], *x.shape[-2:])).strides for x in (a, b))
    for axis, (extent, left, right) in enumerate(zip(shape[:-2], a_strides, b_strides, strict=False)):
        role = Role.LEFT if right == 0 else Role.RIGHT if left == 0 else Role.BOTH
        loops.append(NestLoop(role, extent, left, right, Move(axis)))
    loops += [
        NestLoop(Role.LEFT, shape[-2], left=a.strides[-2], result=Move(rank - 2)),
        NestLoop(Role.RIGHT, shape[-1], right=b.strides[-1], result=Move(rank - 1)),
        NestLoop(Role.SUM, a.shape[-1], a.strides[-1], b.strides[-2]),
    ]
    return Nest(tuple(loops), a, b, (0,) * rank)


class _Slide(NamedTuple):
    """The two loops along a spatial axis, with how far each moves in the image, and where they start."""

    place: NestLoop
    place_step: int
    tap: NestLoop
    tap_step: int
    start: Dim


def _window_slides(op: ops.Window, shape: Shape, tap_strides: Shape) -> list[_Slide]:
    return [
        _Slide(
            NestLoop(Role.LEFT, shape[1 + axis], result=Move(1 + axis)),
            op.strides[axis],
            NestLoop(Role.SUM, size, right=tap_strides[axis]),
            op.dilations[axis],
            -op.before[axis],
        )
        for axis, size in enumerate(op.size)
    ]


def _conv(op: ops.Conv, image: Strided, filters: Strided, shape: Shape) -> Nest:
    return _filtering(
        _window_slides(op, shape, filters.strides), op.groups, image, filters, (0,) * len(shape)
    )


def _pool(op: ops.Pool, image: Strided, shape: Shape) -> Nest:
    """It has no right operand."""
    loops = tuple(
        NestLoop(Role.LEFT, shape[axis], left=image.strides[axis], result=Move(axis))
        for axis in (0, len(shape) - 1)
    )
    return _with_slides(
        Nest(loops, image, image, (0,) * len(shape)), _window_slides(op, shape, (0,) * len(shape))
    )


def _phases(op: ops.ConvTranspose, image: Strided, filters: Strided, shape: Shape) -> Iterator[Nest]:
    """Results a stride apart are reached by the same taps, so each such phase is a plain convolution."""
    along = [
        list(_phases_along(op, axis, shape[1 + axis], filters.strides[axis])) for axis in range(len(op.size))
    ]
    for phase in itertools.product(*along):
        slides, first_results, first_taps = zip(*phase, strict=True)
        taps = filters.window((*first_taps, 0, 0), filters.shape)
        yield _filtering(list(slides), op.groups, image, taps, (0, *first_results, 0))


def _phases_along(
    op: ops.ConvTranspose, axis: int, length: Dim, tap_stride: Dim
) -> Iterator[tuple[_Slide, int, int]]:
    """Each with its first result and its first tap."""
    size, stride, dilation = op.size[axis], op.strides[axis], op.dilations[axis]
    if _tiles(op, axis):  # the taps then just make more columns
        tap = NestLoop(Role.RIGHT, size, right=tap_stride, result=Move(1 + axis))
        yield _Slide(NestLoop(Role.LEFT, length // stride, result=Move(1 + axis, stride)), 1, tap, 0, 0), 0, 0
        return
    apart = stride // math.gcd(stride, dilation)
    for first in range(int(min(dims.bounds(length)[1], stride))):
        reach = first + dims.example(op.before[axis])
        taps = [tap for tap in range(size) if (reach - tap * dilation) % stride == 0]
        place = NestLoop(Role.LEFT, dims.ceildiv(length - first, stride), result=Move(1 + axis, stride))
        tap, first_tap = NestLoop(Role.SUM, len(taps), right=tap_stride * apart), taps[0] if taps else 0
        start = (reach - first_tap * dilation) // stride
        yield _Slide(place, 1, tap, -apart * dilation // stride, start), first, first_tap


def _tiles(op: ops.ConvTranspose, axis: int) -> bool:
    """Whether the windows cover the result along this axis with no gap or overlap, as image patches do."""
    return op.size[axis] == op.spans[axis] == op.strides[axis] and op.before[axis] == op.after[axis] == 0


def _filtering(slides: list[_Slide], groups: int, image: Strided, filters: Strided, starts: Shape) -> Nest:
    last, (channels, outputs) = len(starts) - 1, (filters.shape[-2], filters.shape[-1] // groups)
    loops = (
        NestLoop(
            Role.BOTH,
            groups,
            channels * image.strides[-1],
            outputs * filters.strides[-1],
            Move(last, outputs),
        ),
        NestLoop(Role.LEFT, image.shape[0], left=image.strides[0], result=Move(0)),
        NestLoop(Role.RIGHT, outputs, right=filters.strides[-1], result=Move(last)),
        NestLoop(Role.SUM, channels, image.strides[-1], filters.strides[-2]),
    )
    return _with_slides(Nest(loops, image, filters, starts), slides)


def _filter_gradient(op: ops.ConvFilterGradient, image: Strided, grad: Strided, shape: Shape) -> Nest:
    last, (channels, outputs) = len(shape) - 1, (shape[-2], shape[-1] // op.groups)
    loops = (
        NestLoop(
            Role.BOTH,
            op.groups,
            channels * image.strides[-1],
            outputs * grad.strides[-1],
            Move(last, outputs),
        ),
        NestLoop(Role.LEFT, channels, left=image.strides[-1], result=Move(last - 1)),
        NestLoop(Role.RIGHT, outputs, right=grad.strides[-1], result=Move(last)),
        NestLoop(Role.SUM, image.shape[0], image.strides[0], grad.strides[0]),
    )
    slides = [
        _Slide(
            NestLoop(Role.SUM, grad.shape[1 + axis], right=grad.strides[1 + axis]),
            op.strides[axis],
            NestLoop(Role.LEFT, size, result=Move(axis)),
            op.dilations[axis],
            -op.before[axis],
        )
        for axis, size in enumerate(op.size)
    ]
    return _with_slides(Nest(loops, image, grad, (0,) * len(shape)), slides)


def _with_slides(nest: Nest, slides: list[_Slide]) -> Nest:
    image, loops, edges = nest.left, list(nest.loops), list[Edge]()
    for slide, length, stride in zip(slides, image.shape[1:], image.strides[1:], strict=False):
        tap_reach = (dims.example(slide.tap.extent) - 1) * slide.tap_step
        lowest = slide.start + min(tap_reach, 0)
        highest = slide.start + max(tap_reach, 0) + (slide.place.extent - 1) * slide.place_step
        leaves = not (dims.at_most(0, lowest) and dims.at_most(highest, length - 1))
        for loop, step in ((slide.place, slide.place_step), (slide.tap, slide.tap_step)):
            loops.append(replace(loop, left=step * stride, slide=Move(len(edges), step) if leaves else None))
        if leaves:
            edges.append(
                Edge(slide.start, length, all(dims.at_most(x, 1 << 29) for x in (-lowest, highest, length)))
            )
    origin = image.window((0, *(slide.start for slide in slides), 0), image.shape)
    return replace(nest, loops=tuple(loops), left=origin, edges=tuple(edges))


def merged(loops: Sequence[NestLoop], side: str) -> list[NestLoop]:
    """The loops as the "left" or "right" operand sees them: neighbours that it walks as one are joined."""
    joined: list[NestLoop] = []
    for loop in loops:
        loop = loop if side == "left" else replace(loop, slide=None)
        outer = joined[-1] if joined else None
        if (
            outer
            and not (outer.slide or loop.slide)
            and getattr(outer, side) == getattr(loop, side) * loop.extent
        ):
            loop = replace(loop, extent=joined.pop().extent * loop.extent)
        joined.append(loop)
    return joined


def distance(stride: Dim) -> float:
    """For ordering loops, innermost last. Any order is right, so typical sizes may decide."""
    return abs(dims.typical(stride)) or math.inf


def summed_loops(nest: Nest) -> list[NestLoop]:
    """In the order of the operand that they run through most nearly element by element."""
    loops = nest.of(Role.SUM)

    def ordered(side: str) -> list[NestLoop]:
        return sorted(loops, key=lambda loop: (-distance(getattr(loop, side)), dims.typical(loop.extent)))

    return max(map(ordered, ("left", "right")), key=_locality)


def _locality(loops: list[NestLoop]) -> tuple[int, ...]:
    return tuple(sorted(min(run_length(loops, side), _LONG_RUN) for side in ("left", "right")))[::-1]


_LONG_RUN = 16


def run_length(loops: Sequence[NestLoop], side: str) -> int:
    """How many consecutive elements of an operand the innermost loops read, at typical sizes."""
    length = 1
    for loop in reversed(loops):
        if dims.typical(getattr(loop, side)) != length:
            break
        length *= dims.typical(loop.extent)
    return length
