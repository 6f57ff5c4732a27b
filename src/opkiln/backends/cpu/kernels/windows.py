"""Sliding windows in kernels: which cells of the image a result sees."""

from collections.abc import Iterator, Sequence
from typing import Any

from opkiln import ops
from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.cpu.codegen.emitter import Emitter, Index, ceildiv, unravel
from opkiln.backends.cpu.codegen.kernel import Arguments
from opkiln.backends.cpu.codegen.values import Pointer, Reg
from opkiln.graph import DType, dtypes


def window_arguments(window: ops.Window, image: Strided) -> dict[str, Any]:
    """The geometry is all arguments, so kernels differ only in the number of spatial axes."""
    return {
        "image": image,
        "image_strides": image.strides[:-1],
        "space": image.shape[1:-1],
        "places": (image.shape[0], *window.places(image.shape[1:-1])),
        "size": window.size,
        "strides": window.strides,
        "dilations": window.dilations,
        "before": window.before,
    }


class Line:
    """One row of results along the last spatial axis. `number` counts such rows through the whole batch."""

    def __init__(self, k: Emitter, args: Arguments, dtype: DType, number: Reg) -> None:
        self.k, self.args = k, args
        batch, *place = unravel(number, args.places[:-1])
        self._origin = args.pointer("image", dtype) + batch * args.image_strides[0]
        self._corner = [
            i * stride - before for i, stride, before in zip(place, args.strides, args.before, strict=False)
        ]

    def image_row(self, taps: Sequence[Index]) -> tuple[Pointer, Reg]:
        """The row of the image that these taps along the other axes read, and whether it exists."""
        args, start, inside = self.args, self._origin, self.k.constant(True, dtypes.bool_)
        for axis, tap in enumerate(taps):
            at = self._corner[axis] + tap * args.dilations[axis]
            start += at * args.image_strides[axis + 1]
            inside &= is_within(at, args.space[axis])
        return start, inside

    def image_rows(self, taps: Sequence[Reg] = ()) -> Iterator[tuple[Pointer, Reg]]:
        """`image_row` for every tap, in order."""
        if len(taps) == len(self._corner):
            yield self.image_row(taps)
            return
        for tap in self.k.range(self.args.size[len(taps)]):
            yield from self.image_rows([*taps, tap])


def is_within(index: Reg, length: Reg) -> Reg:
    return index.to(dtypes.uint64) < length.to(dtypes.uint64)


def lines(
    k: Emitter, args: Arguments, dtype: DType, first: Reg, last: Reg
) -> Iterator[tuple[Line, Reg, Reg, Reg]]:
    """The lines that hold the results `first:last`: each with its first result, and the places in range."""
    width = args.places[-1]
    for number in k.range(first // width, ceildiv(last, width)):
        start = number * width
        yield Line(k, args, dtype, number), start, (first - start).max(0), (last - start).min(width)
