"""Sliding windows: convolution, its two gradients, and pooling.

Images are channels-last, `[batch, *space, channels]`, with any number of spatial axes. Along each axis:

    size      how many *taps*, or positions, the window has
    span      how many cells it covers: (size - 1) * dilation + 1
    before    the padding at the start, as `after` is at the end
    places    how many positions it takes in the padded image, which is the length of the result

With size 3, dilation 2, stride 2 and no padding, an image of 9 cells has 3 places. Tap 1 sees cells 2, 4, 6.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.errors import ModelError
from opkiln.graph import Dim, Op, Shape, TensorType, Value, current, dims, dtypes
from opkiln.ops.arithmetic import cast, maximum, widen
from opkiln.ops.checks import misfit, require_equal, require_extents, require_same_type, spell
from opkiln.ops.indexing import Pad
from opkiln.ops.linear import exact_product, product_type, sum_type
from opkiln.ops.precision import may_narrow
from opkiln.ops.reduction import identity
from opkiln.ops.views import flatten, full, numbers, relabel, transpose

Ints = tuple[int, ...]


@dataclass(frozen=True)
class Window(Op):
    """The geometry that windowed operations share, with one entry for each spatial axis."""

    size: Ints
    strides: Ints
    dilations: Ints
    before: Shape
    after: Shape

    @property
    def spans(self) -> Ints:
        return tuple(
            (size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations, strict=True)
        )

    def places(self, space: Shape) -> Shape:
        """How many places the window takes along each axis of an image."""
        axes = zip(space, self.before, self.after, self.spans, self.strides, strict=True)
        return tuple(
            (length + before + after - span) // stride + 1 for length, before, after, span, stride in axes
        )

    def taps(self, places: Ints) -> Iterator[tuple[Ints, tuple[slice, ...]]]:
        """Each tap, with the cells of the padded image that it sees as the window moves."""
        for tap in itertools.product(*map(range, self.size)):
            axes = zip(tap, self.dilations, places, self.strides, strict=True)
            cells = (
                slice(i * dilation, i * dilation + count * stride, stride)
                for i, dilation, count, stride in axes
            )
            yield tap, (slice(None), *cells)

    def padded(self, x: np.ndarray, fill: float) -> np.ndarray:
        return Pad((0, *self.before, 0), (0, *self.after, 0)).reference(x, np.array(fill, x.dtype))


@dataclass(frozen=True)
class Conv(Window):
    """Filters are `[*size, channels / groups, outputs]`. Padding is zero."""

    groups: int

    def infer(self, x: Value, filters: Value) -> TensorType:
        return TensorType(product_type(x.dtype), (x.shape[0], *self.places(x.shape[1:-1]), filters.shape[-1]))

    def reference(self, x: np.ndarray, filters: np.ndarray) -> np.ndarray:
        places = numbers(self.places(x.shape[1:-1]))
        padded = self.padded(x, 0)
        terms = (
            _grouped_product(padded[cells], filters[tap], self.groups) for tap, cells in self.taps(places)
        )
        return sum(terms)  # type: ignore[return-value]


@dataclass(frozen=True)
class ConvTranspose(Window):
    """Each cell spreads over a window of the result, from which `before` and `after` are then cut.

    Filters are `[*size, channels / groups, outputs]`. A negative cut adds zeros.
    """

    groups: int

    @property
    def phase_taps(self) -> Ints:
        """The size of the stride-1 convolution for one phase: the results that lie a stride apart."""
        return tuple(
            (span + stride - 1) // stride for span, stride in zip(self.spans, self.strides, strict=True)
        )

    def result_space(self, space: Shape) -> Shape:
        axes = zip(space, self.before, self.after, self.spans, self.strides, strict=True)
        return tuple(
            (length - 1) * stride + span - before - after for length, before, after, span, stride in axes
        )

    def infer(self, x: Value, filters: Value) -> TensorType:
        space = self.result_space(x.shape[1:-1])
        return TensorType(product_type(x.dtype), (x.shape[0], *space, filters.shape[-1]))

    def reference(self, x: np.ndarray, filters: np.ndarray) -> np.ndarray:
        space = x.shape[1:-1]
        whole = [
            length * stride + span
            for length, stride, span in zip(space, self.strides, self.spans, strict=True)
        ]
        result = np.zeros((len(x), *whole, filters.shape[-1]), sum_type(x.dtype))
        for tap, cells in self.taps(space):
            result[cells] += _grouped_product(x, filters[tap], self.groups).astype(result.dtype)
        cuts = zip(numbers(self.before), numbers(self.result_space(space)), strict=True)
        for axis, (before, length) in enumerate(cuts, 1):
            wanted = np.arange(before, before + length)
            # The last cell of `whole` is beyond every window, so it supplies the added zeros.
            is_outside = (wanted < 0) | (wanted >= result.shape[axis])
            result = result.take(np.where(is_outside, -1, wanted), axis)
        return result


@dataclass(frozen=True)
class ConvFilterGradient(Window):
    """The gradient of a `Conv`'s filters, from its image and the gradient of its result."""

    groups: int

    def infer(self, x: Value, grad: Value) -> TensorType:
        return TensorType(product_type(x.dtype), (*self.size, x.shape[-1] // self.groups, grad.shape[-1]))

    def reference(self, x: np.ndarray, grad: np.ndarray) -> np.ndarray:
        def by_group(cells: np.ndarray) -> np.ndarray:
            places, channels = int(np.prod(cells.shape[:-1])), cells.shape[-1] // self.groups
            return cells.reshape(places, self.groups, channels).transpose(1, 0, 2)

        padded, right = self.padded(x, 0), by_group(grad)
        taps = [exact_product(by_group(padded[cells]).mT, right) for _, cells in self.taps(grad.shape[1:-1])]
        return np.stack(taps).swapaxes(1, 2).reshape(*self.size, x.shape[-1] // self.groups, grad.shape[-1])


@dataclass(frozen=True)
class Pool(Window):
    """The sum ("add") or "max" of each window. Padding takes no part."""

    function: str

    def infer(self, x: Value) -> TensorType:
        return TensorType(x.dtype, (x.shape[0], *self.places(x.shape[1:-1]), x.shape[-1]))

    def reference(self, x: np.ndarray) -> np.ndarray:
        x = x.astype(dtypes.arithmetic_type(x.dtype), copy=False)
        start, places = identity(self.function, x.dtype), numbers(self.places(x.shape[1:-1]))
        padded = self.padded(x, start)
        result = np.full((len(x), *places, x.shape[-1]), start, x.dtype)
        combine = np.add if self.function == "add" else np.maximum
        for _, cells in self.taps(places):
            combine(result, padded[cells], out=result)
        return result


def _grouped_product(x: np.ndarray, matrix: np.ndarray, groups: int) -> np.ndarray:
    depth, outputs = matrix.shape
    cells = int(np.prod(x.shape[:-1]))
    rows = x.reshape(cells, groups, depth).transpose(1, 0, 2)
    columns = matrix.reshape(depth, groups, outputs // groups).transpose(1, 0, 2)
    return exact_product(rows, columns).transpose(1, 0, 2).reshape(*x.shape[:-1], outputs)


def same_padding(
    space: Shape, size: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int] | None = None
) -> tuple[Shape, Shape]:
    """The padding (before, after) that gives `ceil(length / stride)` places. An odd cell goes after."""
    axes = zip(space, size, strides, dilations or [1] * len(space), strict=True)
    totals = [
        dims.maximum((dims.ceildiv(length, stride) - 1) * stride + (taps - 1) * dilation + 1 - length, 0)
        for length, taps, stride, dilation in axes
    ]
    return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)


def _geometry(
    x: Value,
    size: Sequence[Dim],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    before: Sequence[Dim] | None = None,
    after: Sequence[Dim] | None = None,
) -> tuple[Ints, Ints, Ints, Shape, Shape]:
    """The fields of a `Window`, checked and with defaults filled in."""
    rank = x.rank - 2
    if not dtypes.is_number(x.dtype):
        raise ModelError(f"cannot slide a window over {dtypes.name(x.dtype)} values")
    steps = (
        tuple(map(current().guards.fix, size)),
        tuple(strides or [1] * rank),
        tuple(dilations or [1] * rank),
    )
    padding = tuple(before or [0] * rank), tuple(after or [0] * rank)
    if rank < 1 or any(len(entries) != rank for entries in (*steps, *padding)):
        raise ModelError(
            f"the window's size, strides, dilations and padding do not fit an input of rank {x.rank}"
        )
    if not all(0 < number < 1 << 31 for entries in steps for number in entries):
        raise ModelError(
            f"the window's size, strides and dilations must be positive, not {list(map(list, steps))}"
        )
    return *steps, *padding


def _slide(op: Window, x: Value, *others: Value) -> Value:
    require_extents(op.before + op.after, "padding")
    if not all(current().guards.at_most(0, count) for count in op.places(x.shape[1:-1])):
        raise misfit(
            f"a window spanning {list(op.spans)} does not fit an image of {spell(x.shape[1:-1])}", *x.shape
        )
    return current().apply(op, x, *others)


def _check_filters(x: Value, filters: Value, groups: int) -> None:
    require_same_type(x, filters)
    if filters.rank != x.rank or x.rank < 3:
        raise ModelError(f"filters of rank {filters.rank} do not fit an input of rank {x.rank}")
    if groups < 1:
        raise ModelError(f"there must be at least one group, not {groups}")
    require_equal(x.shape[-1], filters.shape[-2] * groups, "channels of the input and of the filters")
    require_equal(filters.shape[-1] % groups, 0, f"filters left over from {groups} groups")


@may_narrow
def conv(x: Value, filters: Value, groups: int = 1, **geometry: Any) -> Value:
    """The keywords are `strides`, `dilations`, `before` and `after`, here and below."""
    _check_filters(x, filters, groups)
    return _slide(Conv(*_geometry(x, filters.shape[:-2], **geometry), groups), x, filters)


@may_narrow
def conv_transpose(x: Value, filters: Value, groups: int = 1, **geometry: Any) -> Value:
    _check_filters(x, filters, groups)
    op = ConvTranspose(*_geometry(x, filters.shape[:-2], **geometry), groups)
    require_extents(op.result_space(x.shape[1:-1]), "the size of the result")
    return current().apply(op, x, filters)


def conv_filter_gradient(
    x: Value, grad: Value, size: Sequence[Dim], groups: int = 1, **geometry: Any
) -> Value:
    require_same_type(x, grad)
    return _slide(ConvFilterGradient(*_geometry(x, size, **geometry), groups), x, grad)


def reversed_filters(filters: Value, groups: int) -> Value:
    """A `Conv`'s filters as those of its `ConvTranspose`: channels and outputs swap within each group."""
    *size, channels, outputs = filters.shape
    by_group = relabel(filters, (*size, channels, groups, outputs // groups))
    channel_axis, group_axis, output_axis = range(len(size), len(size) + 3)
    swapped = transpose(by_group, [*range(len(size)), output_axis, group_axis, channel_axis])
    return flatten(swapped, -2)


def pool(function: str, x: Value, size: Sequence[Dim], **geometry: Any) -> Value:
    return _slide(Pool(*_geometry(x, size, **geometry), function), x)


def average_pool(x: Value, size: Sequence[Dim], **geometry: Any) -> Value:
    """Divides by the number of cells that lie inside the image."""
    wide = widen(x)
    sums = pool("add", wide, size, **geometry)
    before, after = geometry.get("before") or (), geometry.get("after") or ()
    if all(amount == 0 for amount in (*before, *after)):
        return cast(sums / dims.product(size), x.dtype)
    counts = pool("add", full((1, *x.shape[1:-1], 1), 1, wide.dtype), size, **geometry)
    return cast(sums / maximum(counts, 1), x.dtype)
