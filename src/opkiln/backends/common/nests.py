"""Matmul, convolution and its two gradients as one kind of loop nest, over operands in their stored layout.

    for each index of every loop:  result[...] += left[...] * right[...]

Every loop moves through each tensor by a fixed stride, so layouts, groups, strides and dilations are all
just numbers. A loop's `Role` says which operands it moves through. A forward convolution is:

    loop                  role    left (the image)      right (the filters)   result
    group                 BOTH    moves                 moves                 moves
    batch, each position  LEFT    moves                                       moves
    output channel        RIGHT                         moves                 moves
    channel, each tap     SUM     moves                 moves

A *tap* is one position in the filter. The position loop and the tap loop of a spatial axis together *slide* a
window along the image. Where that window can reach into the padding, the nest has an `Edge` for the axis,
and a kernel must read zeros beyond it.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opkiln import ops
from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.graph import Dim, Shape, dims

Product = ops.MatMul | ops.Conv | ops.ConvTranspose | ops.ConvFilterGradient
_LONG_RUN = 16
"""Contiguous reads of this many elements count as good as any longer ones."""


class Role(enum.Enum):
    """Which operands a loop moves through. Only a `SUM` loop does not move through the result."""

    BOTH = enum.auto()
    LEFT = enum.auto()
    RIGHT = enum.auto()
    SUM = enum.auto()


class Move(NamedTuple):
    """Each iteration of a loop goes `step` elements along `axis`."""

    axis: int
    step: Dim = 1


@dataclass(frozen=True)
class NestLoop:
    role: Role
    extent: Dim
    left: Dim = 0
    """Its stride in the left operand."""
    right: Dim = 0
    """Its stride in the right operand."""
    result: Move | None = None
    slide: Move | None = None
    """How it moves along an axis that has padding. Here `axis` is an index into the nest's `edges`."""

    def stride(self, side: str) -> Dim:
        """In the "left" or the "right" operand."""
        return self.left if side == "left" else self.right


class Edge(NamedTuple):
    """A spatial axis of the left operand. Coordinates begin at `start`; outside `0:length` is padding."""

    start: Dim
    length: Dim
    is_small: bool
    """Whether 32 bits surely hold every coordinate."""


@dataclass(frozen=True)
class Nest:
    """The operands' offsets, and `result_starts`, are those of the first iteration of every loop."""

    loops: tuple[NestLoop, ...]
    left: Strided
    right: Strided
    result_starts: Shape
    edges: tuple[Edge, ...] = ()

    def of(self, role: Role) -> list[NestLoop]:
        return [loop for loop in self.loops if loop.role is role]

    def along(self, loops: Sequence[NestLoop], x: Strided) -> Strided:
        """A view of `x`, which has the result's shape, with one axis for each of these loops."""
        strides = (x.strides[loop.result.axis] * loop.result.step if loop.result else 0 for loop in loops)
        return replace(x.window(self.result_starts, extents(loops)), strides=tuple(strides))


def extents(loops: Sequence[NestLoop]) -> Shape:
    return tuple(loop.extent for loop in loops)


def nests(product: Product | ops.Pool, left: Strided, right: Strided, shape: Shape) -> list[Nest]:
    """Nests that together write each element of the result once. Loops of one iteration are left out."""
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
        if right == 0:
            role = Role.LEFT
        elif left == 0:
            role = Role.RIGHT
        else:
            role = Role.BOTH
        loops.append(NestLoop(role, extent, left, right, Move(axis)))
    loops += [
        NestLoop(Role.LEFT, shape[-2], left=a.strides[-2], result=Move(rank - 2)),
        NestLoop(Role.RIGHT, shape[-1], right=b.strides[-1], result=Move(rank - 1)),
        NestLoop(Role.SUM, a.shape[-1], a.strides[-1], b.strides[-2]),
    ]
    return Nest(tuple(loops), a, b, (0,) * rank)


class _Slide(NamedTuple):
    """The two loops along a spatial axis, with how far each moves in the image, and where they start."""

    position: NestLoop
    position_step: int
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
    return _convolution_nest(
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
    """A *phase* is the results that lie a stride apart. The same taps reach them all, as in a plain `Conv`.

    With stride 2 and 3 taps, the even results come from taps 0 and 2, and the odd ones from tap 1.
    """
    by_axis = [
        list(_phases_along(op, axis, shape[1 + axis], filters.strides[axis])) for axis in range(len(op.size))
    ]
    for phase in itertools.product(*by_axis):
        slides = [axis.slide for axis in phase]
        first_taps = [axis.first_tap for axis in phase]
        first_results = [axis.first_result for axis in phase]
        taps = filters.window((*first_taps, 0, 0), filters.shape)
        yield _convolution_nest(slides, op.groups, image, taps, (0, *first_results, 0))


class _AxisPhase(NamedTuple):
    slide: _Slide
    first_result: int
    first_tap: int


def _phases_along(op: ops.ConvTranspose, axis: int, length: Dim, tap_stride: Dim) -> Iterator[_AxisPhase]:
    size, stride, dilation = op.size[axis], op.strides[axis], op.dilations[axis]
    if windows_abut(op, axis):
        # Each result comes from one tap, so the taps act as more output channels, in a single phase.
        position = NestLoop(Role.LEFT, length // stride, result=Move(1 + axis, stride))
        tap = NestLoop(Role.RIGHT, size, right=tap_stride, result=Move(1 + axis))
        yield _AxisPhase(_Slide(position, 1, tap, tap_step=0, start=0), first_result=0, first_tap=0)
        return
    tap_spacing = stride // math.gcd(stride, dilation)
    _, max_length = dims.bounds(length)
    for first_result in range(int(min(max_length, stride))):
        uncropped = first_result + dims.example(op.before[axis])
        taps = [tap for tap in range(size) if (uncropped - tap * dilation) % stride == 0]
        first_tap = taps[0] if taps else 0
        count = dims.ceildiv(length - first_result, stride)
        position = NestLoop(Role.LEFT, count, result=Move(1 + axis, stride))
        tap = NestLoop(Role.SUM, len(taps), right=tap_stride * tap_spacing)
        tap_step = -tap_spacing * dilation // stride  # a later tap reads an earlier cell of the image
        start = (uncropped - first_tap * dilation) // stride
        yield _AxisPhase(_Slide(position, 1, tap, tap_step, start), first_result, first_tap)


def windows_abut(op: ops.ConvTranspose, axis: int) -> bool:
    """Whether the windows cover the result along this axis with no gap or overlap, as image patches do."""
    return op.size[axis] == op.spans[axis] == op.strides[axis] and op.before[axis] == op.after[axis] == 0


def _group_loop(groups: int, channels: Dim, outputs: Dim, image: Strided, right: Strided) -> NestLoop:
    """`channels` and `outputs` are those of one group."""
    last_axis = len(image.shape) - 1
    left_stride, right_stride = channels * image.strides[-1], outputs * right.strides[-1]
    return NestLoop(Role.BOTH, groups, left_stride, right_stride, Move(last_axis, outputs))


def _convolution_nest(
    slides: list[_Slide], groups: int, image: Strided, filters: Strided, starts: Shape
) -> Nest:
    last = len(starts) - 1
    channels, outputs = filters.shape[-2], filters.shape[-1] // groups
    loops = (
        _group_loop(groups, channels, outputs, image, filters),
        NestLoop(Role.LEFT, image.shape[0], left=image.strides[0], result=Move(0)),
        NestLoop(Role.RIGHT, outputs, right=filters.strides[-1], result=Move(last)),
        NestLoop(Role.SUM, channels, image.strides[-1], filters.strides[-2]),
    )
    return _with_slides(Nest(loops, image, filters, starts), slides)


def _filter_gradient(op: ops.ConvFilterGradient, image: Strided, grad: Strided, shape: Shape) -> Nest:
    """Here the batch and the positions are summed over, and the taps move through the result."""
    last = len(shape) - 1
    channels, outputs = shape[-2], shape[-1] // op.groups
    loops = (
        _group_loop(op.groups, channels, outputs, image, grad),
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
    """Adds the loops of each spatial axis, and an edge unless the window provably stays inside the image."""
    image, loops = nest.left, list(nest.loops)
    edges: list[Edge] = []
    for slide, length, stride in zip(slides, image.shape[1:], image.strides[1:], strict=False):
        tap_reach = (dims.example(slide.tap.extent) - 1) * slide.tap_step
        lowest = slide.start + min(tap_reach, 0)
        highest = slide.start + max(tap_reach, 0) + (slide.position.extent - 1) * slide.position_step
        has_edge = not (dims.at_most(0, lowest) and dims.at_most(highest, length - 1))
        for loop, step in ((slide.position, slide.position_step), (slide.tap, slide.tap_step)):
            move = Move(len(edges), step) if has_edge else None
            loops.append(replace(loop, left=step * stride, slide=move))
        if has_edge:
            is_small = all(dims.at_most(x, 1 << 29) for x in (-lowest, highest, length))
            edges.append(Edge(slide.start, length, is_small))
    origin = image.window((0, *(slide.start for slide in slides), 0), image.shape)
    return replace(nest, loops=tuple(loops), left=origin, edges=tuple(edges))


def merged(loops: Sequence[NestLoop], side: str) -> list[NestLoop]:
    """The loops as the "left" or "right" operand sees them: neighbours that it walks as one are joined."""
    joined: list[NestLoop] = []
    for loop in loops:
        if side == "right":
            loop = replace(loop, slide=None)  # only the left operand has edges
        if joined and _can_merge(joined[-1], loop, side):
            outer = joined.pop()
            loop = replace(loop, extent=outer.extent * loop.extent)
        joined.append(loop)
    return joined


def _can_merge(outer: NestLoop, inner: NestLoop, side: str) -> bool:
    if outer.slide or inner.slide:
        return False
    return outer.stride(side) == inner.stride(side) * inner.extent


def distance(stride: Dim) -> float:
    """A stride as a sort key, with 0 as infinite. Any loop order is correct, so typical sizes decide."""
    return abs(dims.typical(stride)) or math.inf


def summed_loops(nest: Nest) -> list[NestLoop]:
    """The `SUM` loops, in the memory order of whichever operand gives the longer contiguous reads."""
    loops = nest.of(Role.SUM)

    def ordered(side: str) -> list[NestLoop]:
        return sorted(loops, key=lambda loop: (-distance(loop.stride(side)), dims.typical(loop.extent)))

    return max(map(ordered, ("left", "right")), key=_locality)


def _locality(loops: list[NestLoop]) -> tuple[int, ...]:
    """The operands' run lengths, the longer first."""
    runs = [min(run_length(loops, side), _LONG_RUN) for side in ("left", "right")]
    return max(runs), min(runs)


def run_length(loops: Sequence[NestLoop], side: str) -> int:
    """How many consecutive elements of an operand the innermost loops read, at typical sizes."""
    length = 1
    for loop in reversed(loops):
        if dims.typical(loop.stride(side)) != length:
            break
        length *= dims.typical(loop.extent)
    return length
