"""A problem as one of the graph's three convolution operations, and that cut into pieces.

Here every tensor is in the graph's order: images `[batch, *space, channels]`, and filters
`[*size, channels / groups, outputs]`.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from opkiln import ops
from opkiln.backends.common.solvers import Convolution, Windowed
from opkiln.conv.problem import Direction, Problem
from opkiln.ops.views import numbers
from opkiln.ops.windows import Ints

_PIECE_ELEMENTS = 1 << 20
"""Of image and result together. As float32, they then stay in the last cache."""
_PIECE_FILTERS = 4
"""Filters are prepared anew for each piece, so it is at least this many times as large as they are."""


class Arrangement(NamedTuple):
    """How a problem's arrays become a convolution's."""

    conv: Convolution
    swapped: bool
    """Whether the image is the second operand."""
    image_order: Ints
    other_order: Ints
    result_order: Ints
    """Each is a permutation from the caller's axes to the graph's."""


def arrange(problem: Problem) -> Arrangement:
    """A transposed convolution is a plain one's data gradient, so x and y just trade places."""
    rank, direction = len(problem.x_shape), problem.direction
    # The permutations that bring an image, and filters, from the caller's layout to the graph's.
    images = tuple(range(rank)) if problem.channels_last else (0, *range(2, rank), 1)
    filters = (*images[1:], 0)
    for_weights = direction == Direction.BACKWARD_WEIGHTS
    swapped = for_weights and not problem.transposed
    orders = (images, images, filters) if for_weights else (images, filters, images)
    shapes, types = problem.operand_shapes, problem.operand_types
    if swapped:
        shapes, types = shapes[::-1], types[::-1]
    image = tuple(shapes[0][axis] for axis in orders[0])
    other = tuple(shapes[1][axis] for axis in orders[1])

    before, after = zip(*problem.padding, strict=True)
    geometry = problem.space(problem.w_shape), problem.stride, problem.dilation, before, after, problem.groups
    op: Windowed
    if for_weights:
        op = ops.ConvFilterGradient(*geometry)
    elif (direction == Direction.FORWARD) != problem.transposed:
        op = ops.Conv(*geometry)
    else:
        op = ops.ConvTranspose(*geometry)
        other = (*other[:-2], other[-1] // problem.groups, other[-2] * problem.groups)
    if isinstance(op, ops.ConvTranspose):
        op = _with_end_padding(op, image[1:-1], problem.space(problem.result_shape))
    elif any(problem.output_padding):
        op = _with_end_padding(op, image[1:-1], problem.space(problem.x_shape))
    layout = "NHWC" if problem.channels_last else "NCHW"
    return Arrangement(Convolution(op, image, other, types, layout), swapped, *orders)


def _with_end_padding(op: Windowed, space: Ints, result_space: Ints) -> Windowed:
    """Sets `after` so that an image of `space` gives that result. If it is negative, cells go unread."""
    if isinstance(op, ops.ConvTranspose):
        space, result_space = result_space, space
    axes = zip(result_space, op.strides, op.spans, op.before, space, strict=True)
    after = [(places - 1) * stride + span - before - length for places, stride, span, before, length in axes]
    return replace(op, after=tuple(after))


class Piece(NamedTuple):
    """A smaller convolution, and the slices of the image and of the result that it covers."""

    op: Windowed
    image: tuple[slice, ...]
    result: tuple[slice, ...]


def whole(conv: Convolution) -> Piece:
    """The one piece that is all of it. A `Conv` takes no negative padding, so its image is cut instead."""
    op, space = conv.op, conv.image[1:-1]
    if isinstance(op, ops.ConvTranspose) or min(numbers(op.after)) >= 0:
        return Piece(op, (), ())
    image = tuple(
        slice(max(length + after, 0)) for length, after in zip(space, numbers(op.after), strict=True)
    )
    return Piece(_with_end_padding(op, _lengths(image, space), conv.places), (slice(None), *image), ())


def pieces(conv: Convolution) -> Iterator[Piece]:
    """Parts of the result, each with the part of the image that it needs. The largest comes first."""
    if isinstance(conv.op, ops.ConvFilterGradient):
        yield whole(conv)
        return
    extents, steps = (conv.image[0], *conv.places), _piece_shape(conv)
    slices_by_axis = [
        [slice(start, min(start + step, extent)) for start in range(0, extent, step)]
        for extent, step in zip(extents, steps, strict=True)
    ]
    for result in itertools.product(*slices_by_axis):
        batch, places = result[0], result[1:]
        ranges = [_image_range(conv, axis, part) for axis, part in enumerate(places)]
        image = tuple(cells for cells, _ in ranges)
        padded = replace(conv.op, before=tuple(padding for _, padding in ranges))
        op = _with_end_padding(padded, _lengths(image, conv.image[1:-1]), _lengths(places, conv.places))
        yield Piece(op, (batch, *image), result)


def _piece_shape(conv: Convolution) -> list[int]:
    """The batch and spatial extents of a piece of the result. Outer axes shrink first."""
    strides = math.prod(conv.op.strides)
    cells_per_place = 1 / strides if isinstance(conv.op, ops.ConvTranspose) else strides
    elements_per_place = max(cells_per_place * conv.image[-1] + conv.other[-1], 1)
    max_places = max(_PIECE_ELEMENTS, _PIECE_FILTERS * math.prod(conv.other)) / elements_per_place
    shape = [conv.image[0], *conv.places]
    for axis, extent in enumerate(shape):
        most = max(int(max_places // math.prod(shape[axis + 1 :])), 1)
        count = (extent + most - 1) // most
        shape[axis] = (extent + count - 1) // count  # equal pieces, so that they share a program
    return shape


def _image_range(conv: Convolution, axis: int, part: slice) -> tuple[slice, int]:
    """Along a spatial axis: the cells of the image that these results read, and the padding before them."""
    op, length = conv.op, conv.image[1 + axis]
    stride, span, before = op.strides[axis], op.spans[axis], numbers(op.before)[axis]
    if isinstance(op, ops.ConvTranspose):
        first = min(max((part.start + before - span) // stride + 1, 0), length)
        stop = min((part.stop - 1 + before) // stride + 1, length)
        return slice(first, max(stop, first)), before + part.start - first * stride
    start, stop = part.start * stride - before, (part.stop - 1) * stride + span - before
    first, last = (min(max(end, 0), length) for end in (start, stop))
    return slice(first, last), max(first - start, 0) if last > first else 0


def _lengths(parts: tuple[slice, ...], space: Ints) -> Ints:
    return tuple(len(range(length)[part]) for part, length in zip(parts, space, strict=True))
